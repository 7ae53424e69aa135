import numpy as np
from onnx import helper
from support.gpu_tools import model_of, open_session

node = helper.make_node
COUNT = 40_000  # so a mean's standard error is 0.005 of the spread


def draws(nodes, runs=1, feeds=None, **options):
    feeds = feeds or {}
    model = model_of(nodes, feeds, [n.output[0] for n in nodes])
    with open_session(model, **options) as session:
        results = [session.run(None, feeds) for _ in range(runs)]
        assert session.stats.plans_built == 1
        return np.array(results)


def assert_unrelated(rows):
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.03


def test_distributions(language):
    nodes = [
        node("RandomUniform", [], "u", shape=[COUNT], low=2.0, high=3.0, seed=1.0),
        node("RandomNormal", [], "n", shape=[COUNT], mean=5.0, scale=2.0, seed=2.0),
    ]
    ((uniform, normal),) = draws(nodes, **language)
    shares = [0.025, 0.16, 0.5, 0.84, 0.975]
    np.testing.assert_allclose(np.quantile(uniform, shares) - 2, shares, atol=0.01)
    np.testing.assert_allclose(np.quantile(normal, shares), [1.08, 3.01, 5, 6.99, 8.92], atol=0.1)
    assert_unrelated([uniform[1:], uniform[:-1], normal[1:], normal[:-1]])


def test_a_seed_repeats_the_sequence_of_runs(language):
    nodes = [node("RandomUniform", [], "u", shape=[COUNT], seed=7.0)]
    first = draws(nodes, runs=3, **language)
    assert_unrelated(first[:, 0])
    np.testing.assert_array_equal(first, draws(nodes, runs=3))


def test_without_a_seed_every_draw_is_new():
    nodes = [node("RandomNormalLike", "x", name) for name in "ab"]
    feeds = {"x": np.zeros(COUNT, np.float32)}
    assert_unrelated(np.reshape([draws(nodes, 2, feeds) for _ in range(2)], (8, COUNT)))


def test_chances():
    chances = np.float32([0, 0.1, 0.3, 0.6])
    feeds = {"x": np.tile(chances, (COUNT, 1))}
    hits = draws([node("Bernoulli", "x", "y", seed=1.0)], feeds=feeds)
    np.testing.assert_allclose(hits.mean((0, 1, 2)), chances, atol=0.01)
    feeds = {"x": np.float32([[-np.inf, *np.log(chances[1:]) + 5]])}
    chosen = draws([node("Multinomial", "x", "y", sample_size=COUNT, seed=1.0)], feeds=feeds)
    np.testing.assert_allclose(np.bincount(chosen.ravel()) / COUNT, chances, atol=0.01)
