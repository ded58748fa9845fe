import torch
from single_nodes import floats

import helpers
import pumice as pm


def test_on_a_gpu_a_small_lstm_is_one_dispatch_for_each_direction_at_any_length():
    torch.manual_seed(0)
    twin, engine = torch.nn.LSTM(5, 32, bidirectional=True), helpers.engine_like("discrete")
    ours = pm.nn.LSTM(5, 32, bidirectional=True, engine=engine)
    ours.load_state_dict({name: x.numpy() for name, x in twin.state_dict().items()})
    fast = pm.capture(ours)
    for length in (6, 40, 70):
        with pm.no_grad(), helpers.checked() as checker:
            y, (_, c) = fast(pm.matrix(x := floats(length, 1, 5), engine=engine))
        want, (_, last) = twin(torch.from_numpy(x))
        helpers.assert_close(y, want.detach())
        helpers.assert_close(c, last.detach())
        assert [one.plan.label for one in checker.launches].count("lstm_sequence") == 2
    assert len(list(fast.graphs())) == 2
