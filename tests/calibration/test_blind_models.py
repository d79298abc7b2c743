"""The fast models behind the blind estimate, against slower routes to the same values."""

import numpy as np
import torch

from pnp_sv.calibration.blind.lens_model import PRIOR_STDS, SYMMETRIC_COUNT, lens_psfs


def test_a_symmetric_lens_is_drawn_in_one_octant_as_it_would_be_everywhere():
    positions = np.argwhere(np.ones((5, 5))) * [50, 75]
    psfs = lens_psfs(positions, (201, 301))
    parameters = torch.zeros(len(PRIOR_STDS))
    parameters[:SYMMETRIC_COUNT] = torch.tensor([0.5, 0.7, 1.5, -1, 0.7, 0, 0.4, 2, -0.5])
    everywhere = psfs(parameters)
    assert (everywhere - everywhere.mT).abs().max() > 0.01
    torch.testing.assert_close(psfs(parameters[:SYMMETRIC_COUNT]), everywhere, atol=1e-5, rtol=0)
