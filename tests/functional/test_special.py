"""The NumPy functions, compared with SciPy's."""

import numpy as np
import pytest
import scipy.special
import torch

import fused_softmax as fs
from support.reference import assert_close

ARRAY_3D = np.random.default_rng(0).normal(0, 3, (20, 30, 40))
READ_ONLY = ARRAY_3D.copy()
READ_ONLY.flags.writeable = False
ARRAYS = {
    "float64": ARRAY_3D,
    "float32": ARRAY_3D.astype(np.float32),
    "integers": ARRAY_3D.astype(np.int64),
    "list": ARRAY_3D[:2].tolist(),
    "read-only": READ_ONLY,
    "broadcast": np.broadcast_to(ARRAY_3D[:1], ARRAY_3D.shape),
    "negative strides": ARRAY_3D[::-1, :, ::-2],
    "Fortran": np.asfortranarray(ARRAY_3D),
    "big-endian": ARRAY_3D.astype(">f8"),
    "record field": np.rec.fromarrays([ARRAY_3D.astype("i1"), ARRAY_3D])["f1"],
}
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
each_name = pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])


@pytest.fixture(autouse=True)
def numba_backend():
    with fs.backend("numba"):
        yield


def assert_matches_scipy(name, *arguments):
    with np.errstate(all="ignore"):
        actual, expected = (
            getattr(module, name)(*arguments) for module in (fs.special, scipy.special)
        )
        exact = getattr(scipy.special, name)(np.asarray(arguments[0], np.float64), *arguments[1:])
    assert (type(actual), actual.dtype, actual.shape) == (
        type(expected),
        expected.dtype,
        expected.shape,
    )
    tensors = (torch.tensor(np.array(a, a.dtype.name)) for a in (actual, exact, expected))
    assert_close(*tensors, terms=0 if name == "softmax" else 1)


@each_name
@pytest.mark.parametrize("kind", ARRAYS)
def test_every_array_kind_and_axis_matches_scipy(name, kind):
    for axis in None, 0, -1, (1, 2), (2, 0), ():
        assert_matches_scipy(name, ARRAYS[kind], axis)


@each_name
def test_scalars_and_empty_batches_match_scipy(name):
    assert_matches_scipy(name, 3.0)
    assert_matches_scipy(name, np.float32(2))
    assert_matches_scipy(name, np.zeros((0, 3)), 1)


@each_name
def test_non_finite_input_matches_scipy(name):
    inf, nan = np.inf, np.nan
    assert_matches_scipy(
        name, [[0, inf, 1], [-inf, -inf, -inf], [0, nan, inf], [-inf, 0, 1], [inf, -inf, 0]], 1
    )


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_invalid_arguments_raise(name):
    function = getattr(fs.special, name)
    with pytest.raises(np.exceptions.AxisError, match="axis 3"):
        function(ARRAY_3D, 3)
    with pytest.raises(ValueError, match="no entries"):
        function([])
    with pytest.raises(TypeError, match="complex"):
        function([1j])


def assert_weighted_matches_scipy(a, b, axis=None, **options):
    """Compares the sums relative to the summed magnitudes of their terms, which can cancel."""
    for return_sign in True, False:
        actual = fs.special.logsumexp(a, axis, b, return_sign=return_sign, **options)
        with np.errstate(all="ignore"):
            expected = scipy.special.logsumexp(a, axis, b, return_sign=return_sign, **options)
        assert type(actual) is type(expected)
        for actual_part, expected_part in (
            zip(actual, expected, strict=True) if return_sign else [(actual, expected)]
        ):
            assert (type(actual_part), actual_part.dtype, actual_part.shape) == (
                type(expected_part),
                expected_part.dtype,
                expected_part.shape,
            )
            np.testing.assert_array_equal(np.isnan(actual_part), np.isnan(expected_part))
    actual, sign = fs.special.logsumexp(a, axis, b, return_sign=True, **options)
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    log_magnitude = scipy.special.logsumexp(a, axis, np.abs(b), **options)
    exact, exact_sign = scipy.special.logsumexp(a, axis, b, return_sign=True, **options)
    error = np.abs(
        sign * np.exp(actual - log_magnitude) - exact_sign * np.exp(exact - log_magnitude)
    )
    assert (error <= np.finfo(actual_part.dtype).eps * (4 + 2 * np.abs(a).max())).all()


@pytest.mark.parametrize("kind", ["float64", "float32", "integers", "list", "negative strides"])
def test_weighted_logsumexp_matches_scipy(kind):
    a, generator = ARRAYS[kind], np.random.default_rng(1)
    b = (generator.normal(size=np.shape(a)) + 0.5).astype(np.float32)
    for axis in None, 0, -1, (2, 0):
        assert_weighted_matches_scipy(a, b, axis)
    assert_weighted_matches_scipy(a, b[0, 0] * (b[0, 0] > 0), -1, keepdims=True)
    assert_weighted_matches_scipy(a, 2.5, 1)
    assert_weighted_matches_scipy(1.0, b, (0, 1), keepdims=True)


@pytest.mark.parametrize(
    ("a", "b", "expected", "sign"),
    [
        ([0, -40], None, 4.248354255291589e-18, 1),
        ([0, -40], [1, 2], 8.496708510583178e-18, 1),
        ([1000, 1000, 1000], [1, 2, -3], -np.inf, 0),
        ([1000, 1000], [1, -2], 1000, -1),
        ([np.nan, np.inf, 2], [0, 0, 1], 2, 1),
        ([1, 2], [0, 0], -np.inf, 0),
        ([-np.inf, -np.inf], [1, -1], -np.inf, 0),
        ([-np.inf, -np.inf], None, -np.inf, 0),
        ([np.inf, 0], [-1, 1], np.inf, -1),
        ([np.inf, np.inf], [-1, 1], np.nan, np.nan),
        ([np.nan, 0], None, np.nan, np.nan),
        ([0, 1], [np.inf, 1], np.inf, 1),
        ([], None, -np.inf, -1),  # as in SciPy
        (3, -1, 3, -1),
    ],
)
@pytest.mark.parametrize("name", ["numba", "torch"])
def test_logsumexp_matches_known_values(name, a, b, expected, sign):
    with fs.backend(name):
        actual = fs.special.logsumexp(a, b=b, return_sign=True)
    np.testing.assert_allclose(actual, (expected, sign), rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.bool_])
def test_logsumexp_matches_scipy_dtypes_and_shapes(dtype):
    for a in np.ones((), dtype), np.ones(0, dtype), np.ones((3, 4), dtype):
        for options in {}, {"axis": -1}, {"keepdims": True}, {"b": 2}, {"b": np.float32(2)}:
            actual, expected = (m.logsumexp(a, **options) for m in (fs.special, scipy.special))
            np.testing.assert_allclose(actual, expected, rtol=1e-3, strict=True)


def test_weighted_rows_split_across_threads_match_scipy(threads, launches):
    threads(3)
    a, b = np.random.default_rng(2).normal(0, 3, (2, 2, 70_001))
    assert_weighted_matches_scipy(a, b, 1)
    assert set(launches) == {("cpu", "weighted_sum")}


def test_logsumexp_error_names_invalid_argument():
    with pytest.raises(TypeError, match=r"b must.*complex"):
        fs.special.logsumexp([1.0], b=[1j])
    with pytest.raises(ValueError, match="broadcast"):
        fs.special.logsumexp([1, 2], b=[1, 2, 3])
