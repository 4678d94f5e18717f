"""Plans for data that is spread over the partitions of Dask collections.

sources   a recipe for each partition; shuffled data is computed once and kept
survey    the first pass: lengths, sizes, classes, content digests
cuts      which rows of a partition each fold learns from
layout    folds and the level-2 sample laid over the partitions: a `Partitioned`, which stands for X
bodies    what the jobs do
passes    the reads of one pass, and the bound on reading ahead
build     the plan
alone     the same for one wrapper outside a stack
"""
