"""`runnext bench`: the same work on runnext and on its peers, in one run."""
