"""`runnext bench`: the same work on runnext and on its peers, in one run.

The folders hold the workloads, and `catalogue` lists them. `measuring` runs one, `report` collects
the results as JSON, and `terminal`, `page` and `charts` show them.
"""
