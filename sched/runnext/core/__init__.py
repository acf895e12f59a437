"""The task scheduler. It is private, and knows nothing of arrays. Other packages use `lowlevel`.

It follows Go's runtime. A *task* (Go's G) is a call and its future. A *runner* (M) is a thread. A
*worker* (P) is a permit to run tasks, with its own queue, and a runner holds at most one.

A *claim cell* is a list of one item, and whoever pops the item owns it. Queues hold cells and not
tasks. So running, cancelling and stealing a task need no lock, a task that was taken elsewhere
leaves only an empty list behind, and queueing it twice is harmless.

| Subject | Modules |
|---|---|
| Submitting | submitter, signatures, mapping, batch, contexts, costs, settings |
| Tasks and futures | task, future, futures_compat, failure, event_future, when_all |
| Running | scheduler, run_queue, picker, runner, worker, pool, monitor, current |
| Waiting in a task | suspension, coroutines, demand, waitable, cross_waits |
| Groups and timeouts | group, scope, limit, deadline, async_exit |
| Channels | channel, select, timer, parking, waiter, wait_queue |
| Ending | shutdown, process, second_interrupt |
| Deadlocks | deadlock, global_deadlock |
| The stall log | stalls, stall_survey, stall_report, resubmission, lock_waits |
| Watching | dump, stacks, printed_stacks, stats, load, progress, progress_display, text |
| BLAS threads | blas, blas_policy, blas_requests |
| Extending | lowlevel, hooks, admission, native/ |

The hot path takes no lock. It relies on two things that CPython gives with and without the GIL: a
single `list`, `deque`, `dict` or `set` method is atomic, and a thread's write to one of those or to
an attribute is visible before its next read. So where two threads must not miss each other, each
writes its own field and then reads the other's. At least one of them then sees the other's write.

Iteration is not one method. Take a snapshot of a shared list or dict with `[*x]` or `{**x}`, since
on Python 3.11 the garbage collector, and so another thread, can run in the middle of their
`copy()`. A deque needs `x.copy()`, and `tuple(x)` is safe for none of them.

Ctrl-C can interrupt the main thread almost anywhere, so every step on a caller's thread is atomic
or can be repeated. `runnext_devices.sync.interrupts` has the tools for that.
"""
