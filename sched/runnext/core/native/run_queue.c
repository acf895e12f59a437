#include "run_queue.h"

void queue_init(RunQueue *queue)
{
    atomic_init(&queue->head, 0);
    atomic_init(&queue->tail, 0);
}

bool queue_is_empty(RunQueue *queue)
{
    /* Neither goes back, so with the head read first, equal means that it was empty then. */
    uint32_t head = atomic_load(&queue->head);
    return head == atomic_load(&queue->tail);
}

bool queue_put(RunQueue *queue, uint32_t node)
{
    uint32_t tail = atomic_load_explicit(&queue->tail, memory_order_relaxed);
    if (tail - atomic_load(&queue->head) == QUEUE_SIZE)
        return false;
    atomic_store_explicit(&queue->cells[tail % QUEUE_SIZE], node, memory_order_relaxed);
    atomic_store(&queue->tail, tail + 1);
    return true;
}

uint32_t queue_take(RunQueue *queue, uint32_t *batch, uint32_t most)
{
    for (;;) {
        uint32_t head = atomic_load(&queue->head);
        uint32_t length = atomic_load(&queue->tail) - head;
        uint32_t count = length - length / 2;
        if (count == 0)
            return 0;
        if (count > most)
            count = most;
        /* The owner may be overwriting these, but only if the head has moved. */
        for (uint32_t i = 0; i < count; i++)
            batch[i] = atomic_load_explicit(&queue->cells[(head + i) % QUEUE_SIZE],
                                            memory_order_relaxed);
        if (atomic_compare_exchange_strong(&queue->head, &head, head + count))
            return count;
    }
}
