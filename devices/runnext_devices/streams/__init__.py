"""A device made of streams, written once above the `Driver` interface.

A *stream* runs its work in order. A *stream event* is a point in a stream, which other streams or a
host thread can wait for. A *block* is a dense array in device memory, and a *buffer* is the handle
on one that callers hold.

A device has a stream for kernels, one for each direction of copies, and one for copies from other
devices. All calls join one backlog, and the *submission thread* issues them to the streams in that
order. So an event is always recorded before anything waits for it, and one thread decides what is
in memory. Each stream has a *completion thread*, which sleeps on its events in turn. Only these
threads wait for the device; a worker never does. They start on need and end when they are idle,
except for the submission thread of a real GPU.
"""
