FUTURE_API=frozenset("_done _exception _result _error _label _wait _listen _subscribe _scheduler _inputs _is_users".split())
SCHEDULER_INTERNALS=frozenset("pool finder monitor blas blocked waits joiners enqueue resume next_task".split())
