"""A program for `test_consumers`, which runs it with SCIPY_ARRAY_API=1."""

import numpy as np
import pytest
import sklearn
from scipy import cluster, fft, integrate, ndimage, signal, special, stats
from sklearn import decomposition, discriminant_analysis, linear_model, metrics, naive_bayes
from sklearn import preprocessing as scaling
from sklearn.utils.estimator_checks import check_array_api_input

import runnext
import runnext.array_api as xp

X = np.random.default_rng(0).random((12, 4))
LABELS = np.arange(12) % 3

CALLS = [
    lambda x, y: stats.zscore(x),
    lambda x, y: stats.skew(x[:, 0]),
    lambda x, y: stats.ttest_ind(x[:, 0], x[:, 1]).pvalue,
    lambda x, y: stats.pearsonr(x[:, 0], x[:, 1]).statistic,
    lambda x, y: stats.entropy(x),
    lambda x, y: fft.irfft(fft.rfft(x, axis=0), axis=0),
    lambda x, y: fft.dct(x),
    lambda x, y: special.logsumexp(x),
    lambda x, y: special.softmax(x, axis=1),
    lambda x, y: special.erf(x),
    lambda x, y: signal.fftconvolve(x, x),
    lambda x, y: ndimage.gaussian_filter(x, 1.0),
    lambda x, y: cluster.vq.whiten(x),
    lambda x, y: integrate.trapezoid(x),
    lambda x, y: metrics.confusion_matrix(y, y[::-1]),
    lambda x, y: metrics.f1_score(y, y[::-1], average=None),
    lambda x, y: metrics.r2_score(x, x**2, multioutput="raw_values"),
    lambda x, y: metrics.pairwise.rbf_kernel(x),
    lambda x, y: scaling.LabelEncoder().fit_transform(y * 7),
]
ESTIMATORS = [
    decomposition.PCA(2, svd_solver="full"),
    discriminant_analysis.LinearDiscriminantAnalysis(),
    linear_model.LogisticRegression(),
    linear_model.Ridge(solver="svd"),
    naive_bayes.GaussianNB(),
    scaling.StandardScaler(),
]


def gradient_of(fn, x):
    with runnext.Tape() as tape:
        tape.watch(x)
        y = fn(x)
    return np.array(tape.gradient(y, x))


def check_ufuncs_stay_ops(ex, x):
    expected = special.expit(X)
    assert special.expit(x).device is special.gammaln(x).device is x.device
    np.testing.assert_allclose(ex.capture(lambda a: special.expit(a), x)(x), expected)
    np.testing.assert_allclose(gradient_of(special.expit, x), expected * (1 - expected))
    np.testing.assert_allclose(gradient_of(lambda a: special.xlogy(a, a), x), np.log(X) + 1)


def check_logsumexp_is_as_the_manual_says(x):
    np.testing.assert_allclose(gradient_of(special.logsumexp, x), special.softmax(X))
    with np.errstate(all="ignore"):
        assert np.isnan(gradient_of(special.logsumexp, x + 1000)).all()
    with pytest.raises(RuntimeError, match="written in place"):
        gradient_of(lambda a: special.logsumexp(a, b=xp.ones_like(a)), x)


with runnext.Executor(2, devices=[runnext.SimulatedDevice(latency=0)]) as ex:
    runnext.set_default_executor(ex)
    for device in ("cpu", "sim:0"):
        x, y = xp.asarray(X, device=device), xp.asarray(LABELS, device=device)
        for number, call in enumerate(CALLS):
            with sklearn.config_context(array_api_dispatch=True):
                found = call(x, y)
            assert isinstance(found, runnext.Tensor), (device, number)
            np.testing.assert_allclose(found, call(X, LABELS), atol=1e-12, err_msg=str(number))
        check_ufuncs_stay_ops(ex, x)
        check_logsumexp_is_as_the_manual_says(x)
        for estimator in ESTIMATORS:
            name, checks_values = type(estimator).__name__, not hasattr(estimator, "svd_solver")
            check_array_api_input(name, estimator, xp.__name__, device, "float64", checks_values)
