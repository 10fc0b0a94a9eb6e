import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from neutral_train.backend import random_state


@given(st.lists(st.sampled_from(["nothing", "normal", "uniform", "seed", "go back"]), max_size=12))
def test_a_captured_state_is_numpys_own_whatever_was_drawn(actions):
    np.random.seed(0)
    states = [random_state.capture([])]
    for action in actions:
        if action in ("normal", "uniform"):
            getattr(np.random, action)()
        elif action == "seed":
            np.random.seed(0)
        elif action == "go back":
            random_state.restore(states[-2:][0], [])
        states.append(random_state.capture([]))
        np.testing.assert_equal(states[-1]["numpy"], np.random.get_state(legacy=False))
