"""Run jobs on a Dask cluster.

Dask's scheduler keeps no order across workers, piles tasks up where their data is, and after a
crash blames whatever was nearby. So the client decides: it keeps one task submitted per worker
thread, in the queue's order, and starts a job again when its worker is lost.

    dispatch     the run, and its loop
    running      one job on one worker, or on a thread of the caller
    workers      the workers that may be used, and their free threads and resources
    packages     the check that a worker must pass first
    inputs       the plan's inputs, sent once and in pieces
    connection   requests that cannot block the caller, through the active client or our own
    tasks        what runs on the workers; a job that may crash or overrun runs in a `child`
    workarounds  all that relies on Dask's internals, each with its reason
"""
