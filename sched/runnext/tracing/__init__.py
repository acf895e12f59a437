"""Traces, which show where time goes, and the reports that environment variables turn on.

While a trace is open, `recorder` only appends events to a `log`, so that tasks are slowed as little
as possible. Everything else is worked out when the trace is read: `spans` turns the events into a
`timeline`, which `summary` adds up and `perfetto` saves.
"""
