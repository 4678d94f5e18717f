"""Plans for data that is held in the partitions of Dask collections.

sources       a recipe for each partition, and the jobs that read runs of partitions
scan          the first pass: lengths, sizes, classes, content digests
cuts          which rows of a partition each fold learns from
sampling      samples that keep every class
time_folds    folds in the order of a time column
piecewise     what a wrapper implements to be fitted a partition at a time
layout        the folds and the level-2 sample, by partition: a `Partitioned`
bodies        what the jobs do
callers_code  checks that the user's own code acts alike on every worker
passes        the reads of each pass, and the bound on reading ahead
build         the plan
rows          all this behind the interface that rows in memory have
standalone    the fit of one wrapper outside a stack
boosters      LightGBM and XGBoost fitted on all the workers at once
"""
