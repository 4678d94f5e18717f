import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dstack import Blockwise, Incremental, StackingRegressor, Subsample
from dstack.engine.job import Settings
from dstack.engine.run import capacity
from tests.cluster_support import Cluster, wait_until
from tests.partitioned.support import Recall, divided, table

FRAME = table().drop(columns="label")
STACK = StackingRegressor(
    [
        ("stream", Incremental(make_pipeline(StandardScaler(), SGDRegressor()))),
        ("blocks", Blockwise(Ridge())),
        ("sample", Subsample(Ridge(), 99)),
    ],
    cv=2,
    max_meta_rows=100,
    random_state=0,
)


@pytest.mark.parametrize("repartition", [False, True])
def test_persisted_data_is_used_where_it_is_and_left_there(cluster, repartition):
    def prepared(lazy):
        lazy = lazy.repartition(npartitions=7) if repartition else lazy
        return lazy.drop(columns="value"), lazy["value"]

    persisted = cluster.client.persist(divided(FRAME))
    ours = clone(STACK).set_params(scheduler=cluster.address).fit(*prepared(persisted))
    theirs = clone(STACK).set_params(n_jobs=1).fit(*prepared(divided(FRAME)))
    np.testing.assert_allclose(ours.oof_, theirs.oof_)
    assert len(cluster.client.compute(persisted).result()) == 360
    with pytest.raises(ValueError, match="persisted on the Dask cluster"):
        theirs.fit(*prepared(persisted))
    cluster.client.cancel(persisted)
    wait_until(lambda: not cluster.tasks())


@pytest.mark.slow
def test_a_worker_that_dies_in_the_middle_of_a_pass_changes_nothing(tmp_path):
    lazy = divided(FRAME)
    dying = ("dying", Incremental(Recall(fault="die once", folder=tmp_path)))
    stack = clone(STACK).set_params(estimators=[*STACK.estimators, dying])
    with Cluster(workers=2, forked=True, options=("--memory-limit", "3GB")) as own:
        assert capacity(Settings(own.address)) == (2, 3e9, 6e9, 3e9)
        ours = clone(stack).set_params(scheduler=own.address).fit(lazy, lazy["value"])
        assert len(own.client.nthreads()) == 1
    theirs = stack.set_params(n_jobs=1).fit(lazy, lazy["value"])
    np.testing.assert_allclose(ours.oof_, theirs.oof_)
    np.testing.assert_allclose(ours.predict(FRAME), theirs.predict(FRAME))
    assert len(ours.estimators_[-1].estimator_.batches_) == 4
