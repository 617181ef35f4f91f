import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import train_star as star


def awkward_maps():
    maps = torch.zeros(1, 8, 64, 64)  # the first stays empty
    maps[0, 1] = 1
    maps[0, 2, 61, 59] = 3.7
    maps[0, 3, 0, 0] = 1e-7  # less than the smallest mass that is divided by
    maps[0, 4, 9, 5:40] = 1
    maps[0, 5, 20:23, 20:23] = 1
    maps[0, 6, 61, 59], maps[0, 6, 61, 60] = 1, 1e-6
    maps[0, 7] = torch.eye(64)
    return maps


@pytest.mark.parametrize("kind", ["smoothl1", "wing", "l1", "l2"])
@pytest.mark.parametrize("version", [1, 2])
def test_star_stays_finite_on_flat_and_single_cell_maps(kind, version):
    for labels in (torch.full((1, 8, 2), 0.3), star.map_moments(awkward_maps())[0]):
        maps = awkward_maps().requires_grad_()
        loss = star.star_loss(maps, labels, kind, version=version)
        loss.backward()
        assert loss.isfinite() and maps.grad.isfinite().all()


def test_a_single_cell_has_no_spread():
    assert star.map_moments(awkward_maps())[1][0, 2].abs().max() < 1e-7


@given(st.integers(0, 2**31))
def test_closed_form_axes_diagonalise(seed):
    root = torch.randn(16, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    covariance = root @ root.mT
    variances, cos, sin = star.principal_axes(covariance)
    axes = torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)
    torch.testing.assert_close(axes @ variances.diag_embed() @ axes.mT, covariance)


def test_awing_has_no_gradient_at_its_target():
    target = torch.rand(1, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    exact = target.clone().requires_grad_()
    star.awing_losses([exact], target, torch.ones(1))[0].backward()
    assert exact.grad.abs().max() < 1e-9


def test_star_takes_oblong_half_precision_maps_under_autocast():
    torch.manual_seed(0)
    maps, labels = (torch.rand(2, 3, 12, 20) ** 8).bfloat16(), torch.rand(2, 3, 2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = star.star_loss(maps, labels)
    assert loss.dtype == torch.float32
    torch.testing.assert_close(loss, star.star_loss(maps.float().mT, labels.flip(2)))


def test_heatmaps_ignore_a_large_bias_in_channels_last():
    torch.manual_seed(0)
    model = star.StackedHourglass(star.Config(stacks=1, width=16)).to(memory_format=torch.channels_last)
    images = star.network_input(torch.randint(256, (2, 256, 256, 3), dtype=torch.uint8))
    with torch.no_grad():
        expected = model(images)[0]["heat"]
        model.stacks[0].heads["heat"].bias += 30
        torch.testing.assert_close(model(images)[0]["heat"], expected, atol=1e-3, rtol=0)
