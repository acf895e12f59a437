"""A device made of streams, written once above the `Driver` interface.

A *stream* runs its work in order. A *stream event* is a point in a stream, which
other streams or a host thread can wait for. A *block* is a dense array in device memory,
and a *buffer* is the handle on one that callers hold.

Calls join one backlog, and the *feeder* thread issues them to the streams in that order.
So an event is always recorded before anything waits for it, and one thread
decides what is in memory. Only the feeder and the completion threads wait.
"""
