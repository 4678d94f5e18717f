"""Run jobs as Dask tasks, on this machine or on a cluster. Knows nothing of models or costs.

    job         what goes in (jobs, plans, settings) and what comes out (events)
    run         the way in: `start` chooses where the jobs run
    base        `Run`, the interface that all schedulers share
    job_queue   which jobs are waiting, ready and running
    order       what a run asks to learn which job starts next, and on how many threads
    attempt     calls one job, within its `threads` and collecting its `warnings`
    serialize   pickles jobs and values for other processes
    capacity    the size of the machine or cluster, before any job runs
    local/      the calling thread, or a pool of threads and processes
    cluster/    a Dask cluster

Worker processes import this package, so it imports nothing itself.
"""
