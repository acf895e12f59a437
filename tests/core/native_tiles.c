/* Tiles that need no GIL, for the tests of the native queues. */

#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

#define PATIENCE 60000 /* naps; reached only by a test that is failing */
#define NAP 1000

typedef struct {
    int (*run)(void *self, int64_t tile);
    _Atomic int64_t begun, ended;
    _Atomic int64_t quorum; /* a tile ends once this many have begun */
    int64_t naps, status;
} Tiles;

int run(void *self, int64_t tile)
{
    Tiles *tiles = self;
    tiles->begun++;
    for (int64_t nap = 0; nap < tiles->naps && tiles->begun < tiles->quorum; nap++)
        usleep(NAP);
    tiles->ended++;
    return tile == 0 ? tiles->status : 0;
}

void open_gate(Tiles *gate) { gate->quorum = 0; }

/* Called with the GIL, which it keeps. Returns how many of the tiles ended meanwhile. */
int open_and_watch(Tiles *gate, Tiles *tiles)
{
    open_gate(gate);
    for (int nap = 0; nap < PATIENCE && tiles->ended < tiles->quorum; nap++)
        usleep(NAP);
    return tiles->ended;
}
