import numpy as np
import pytest
from support.gpu_tools import check_op

from texelrt.ops import suppression


def detections(batches, classes, count):
    rng = np.random.default_rng(count)
    corners = rng.uniform(0, 12, (batches, count, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(1, 6, corners.shape)], axis=2)
    return boxes.astype("f"), rng.uniform(0, 1, (batches, classes, count)).astype("f")


def check_choice(config, boxes, scores, most, overlap, *floor, **attributes):
    limits = [np.float32([value]) for value in (overlap, *floor)]
    check_op(config, "NonMaxSuppression", boxes, scores, [most], *limits, fixed=[2], **attributes)


def test_images_and_classes(config):
    check_choice(config, *detections(2, 3, 45), 7, 0.3, 0.4, center_point_box=1)


@pytest.mark.parametrize("most", [0, 5])
def test_nothing_is_chosen(most):
    check_choice({}, *detections(1, 1, 9), most, 0.5, 2)


def test_a_chain_of_overlaps_takes_more_rounds(monkeypatch):
    """Each box overlaps only its neighbours, and each word ends with one that is kept."""
    monkeypatch.setattr(suppression, "_FIRST_ROUNDS", 2)
    x = np.concatenate([[-50], np.arange(129)]).astype("f")
    boxes = np.stack([x, 0 * x, x + 2, 0 * x + 1], axis=1)[None]
    check_choice({}, boxes, -x[None, None], 2**63 - 1, 0.2)


def test_the_search_widens_when_the_best_boxes_are_not_enough(monkeypatch):
    monkeypatch.setattr(suppression, "_FIRST_BOXES", 20)
    monkeypatch.setattr(suppression, "_MOST_STORED_WORDS", 20)
    check_choice({}, *detections(1, 1, 70), 18, 0.1)
