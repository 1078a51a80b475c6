from runtime.soak import ERRORS, soak


def test_a_short_soak():
    assert soak(faults=48, seed=0, jobs=2).keys() >= ERRORS.keys()
