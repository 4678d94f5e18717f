"""Run jobs on this machine.

caller          one job at a time, in the calling thread
pool            a job on each core; a `slot` runs it on a thread or in a worker `process`
worker          the program of such a process, which reads its data from `shared_memory`
fork_server     on Linux, the process that the workers are forked from
machine         the limits on cores and memory, and which job has which GPU
dask_tasks      makes each job a task of Dask's local scheduler, which its diagnostics see
"""
