import numpy as np
import pytest
from numpy.testing import assert_allclose

from keras_conceptor import Conceptor, Correlation, best_aperture
from keras_conceptor.algebra import lbfgs
from keras_conceptor.algebra.moments import Factored, Layout

pytestmark = pytest.mark.jax_only
DIM = 6
ZERO, ONE = Conceptor(np.zeros((DIM, DIM))), Conceptor(np.eye(DIM))


def draw(rng):
    """A conceptor whose eigenvalues are soft, 0 or 1, often in a basis that others share."""
    basis = np.linalg.qr(rng.standard_normal((DIM, DIM)))[0] if rng.random() < 0.7 else np.eye(DIM)
    kinds = rng.choice(3, DIM, p=rng.dirichlet([0.5] * 3))
    spectrum = np.choose(kinds, [0, 1, rng.uniform(0.05, 0.95, DIM)])
    return Conceptor(basis * spectrum @ basis.T)


def close(a, b):
    assert_allclose(a.matrix, b.matrix, atol=1e-7)


@pytest.mark.parametrize("seed", range(60))
def test_laws(seed):
    rng = np.random.default_rng(seed)
    a, b, c = draw(rng), draw(rng), draw(rng)
    close(~~a, a)
    close(a | b, b | a)
    close(a & b, b & a)
    close((a | b) | c, a | (b | c))
    close((a & b) & c, a & (b & c))
    close(~(a & b), ~a | ~b)
    close(a | ZERO, a)
    close(a & ONE, a)
    close(a | ONE, ONE)
    close(a & ZERO, ZERO)
    close(a | a, a.adapt(2**0.5))
    close(a & a, a.adapt(2**-0.5))
    close(a.adapt(2).adapt(3), a.adapt(6))
    close((a | b).adapt(3), a.adapt(3) | b.adapt(3))
    close(~a.adapt(3), (~a).adapt(1 / 3))
    assert ZERO <= a & b <= a <= a | b <= ONE
    assert (a <= b) == (~b <= ~a)
    assert (a | b).quota >= a.quota - 1e-9


@pytest.mark.parametrize("samples", [2, 50])
def test_definition_and_or_adds_correlations(samples):
    x, y = np.random.default_rng(0).standard_normal((2, samples, DIM))
    r, s = x.T @ x / samples, y.T @ y / samples
    a, b = Conceptor.from_data(x, aperture=3), Conceptor.from_data(y, aperture=3)
    assert_allclose(a.matrix, r @ np.linalg.inv(r + np.eye(DIM) / 9), atol=1e-12)
    assert_allclose((a | b).matrix, (r + s) @ np.linalg.inv(r + s + np.eye(DIM) / 9), atol=1e-10)
    close(a.adapt(2), Conceptor.from_data(x, aperture=6))


def test_projectors_join_and_intersect():
    def span(*vectors):
        basis = np.linalg.qr(np.array(vectors, float).T)[0]
        return Conceptor(basis @ basis.T)

    floor, ramp = span([1, 0, 0], [0, 1, 0]), span([1, 0, 0], [0, 1, 1])
    assert floor & ramp == span([1, 0, 0])
    assert floor | ramp == Conceptor(np.eye(3))
    assert span([1, 0, 0]) | span([1, 1, 0]) == floor
    assert span([1, 0, 0]) < floor
    assert not floor <= ramp and not ramp <= floor


def test_values_by_hand():
    c = Conceptor(np.diag([0.5, 1, 0]))
    assert_allclose(c.spectrum, [1, 0.5, 0])
    assert c.quota == pytest.approx(0.5)
    assert_allclose(c([2, 2, 2]), [1, 2, 0])
    assert_allclose(c.evidence([[2, 0, 0], [0, 1, 5]]), [2, 1])
    assert_allclose(c.adapt(2).spectrum, [1, 0.8, 0])
    assert_allclose(c.adapt(0).spectrum, [1, 0, 0])
    assert_allclose(c.adapt(np.inf).spectrum, [1, 1, 0])
    assert c.similarity(c) == pytest.approx(1)
    assert c.similarity(~c) == pytest.approx(0.25 / 1.25)


def test_a_conceptor_is_immutable():
    source = np.eye(2)
    c = Conceptor(source)
    source[0, 0] = 0
    assert c.quota == 1
    with pytest.raises(ValueError, match="read-only"):
        c.matrix[0, 0] = 0


def test_best_aperture_is_the_peak_of_the_slope():
    x = np.random.default_rng(0).standard_normal((200, DIM)) * [3, 2, 2, 1, 0.1, 0]
    grid = np.geomspace(0.05, 50, 400)
    norms = [np.sum(Conceptor.from_data(x, aperture).matrix ** 2) for aperture in grid]
    assert best_aperture(x) == pytest.approx(grid[np.gradient(norms).argmax()], rel=0.03)
    close(Conceptor.from_data(100 * x, "auto"), Conceptor.from_data(x, "auto"))


def test_batches_add_up_and_a_bad_one_is_left_out():
    x = np.random.default_rng(0).standard_normal((25, DIM))
    running = Correlation().update(x[:3])
    with pytest.raises(ValueError, match="NaN"):
        running.update(np.full((1, DIM), np.nan))
    close(running.update(x[3:]).conceptor(2), Conceptor.from_data(x, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Conceptor(np.ones((2, 3))), "square"),
        (lambda: Conceptor([[0.5, 0.4], [0, 0.5]]), "symmetric"),
        (lambda: Conceptor(2 * np.eye(2)), "eigenvalues"),
        (lambda: Conceptor.from_data(np.ones((0, 2))), "at least one"),
        (lambda: Conceptor.from_data(np.ones((2, 2)), 0), "aperture"),
        (lambda: ONE | Conceptor(np.eye(2)), "one size"),
        (lambda: ONE(np.ones(2)), "length"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_sketch_recovers_strong_directions_the_diagonal_and_the_mean():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500, 4)) @ rng.standard_normal((4, 59)) + rng.random(59)
    x = np.hstack([x + 0.01 * rng.standard_normal(x.shape), np.ones((500, 1))])
    layout = Layout.within((), 60, max_floats=60 * 12)
    assert layout.shape == (60, 12)
    moment = layout.decode(layout.of_rows(x[:200]) + layout.of_rows(x[200:])).dense()
    exact = x.T @ x
    assert np.linalg.norm(moment - exact) < 1e-3 * np.linalg.norm(exact)
    assert_allclose(np.diag(moment), np.diag(exact), rtol=1e-6)
    assert_allclose(moment[-1], exact[-1], atol=0.1)


def test_keep_free_is_not_of_the_conceptor():
    rng = np.random.default_rng(0)
    used, rows = Factored(rng.standard_normal((DIM, 2)), rng.random(DIM)), rng.random((3, DIM))
    assert_allclose(used.keep_free(rows), (~Conceptor.from_correlation(used.dense(), 1))(rows))


def test_lbfgs_finds_the_least_of_a_quadratic_and_stays_where_nothing_is_finite():
    rng = np.random.default_rng(0)
    matrix, target = rng.normal(size=(40, 12)) * np.logspace(0, 1, 12), rng.normal(size=(40, 3))

    def squares(x):
        return np.sum((matrix @ x - target) ** 2), 2 * matrix.T @ (matrix @ x - target)

    found = lbfgs.minimize(squares, np.zeros((12, 3)), 100, 1e-14)
    np.testing.assert_allclose(found, np.linalg.lstsq(matrix, target)[0], atol=1e-5)
    assert lbfgs.minimize(lambda x: (np.nan, x), np.ones(2), 5, 0).tolist() == [1, 1]
