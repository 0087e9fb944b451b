"""Whole image models, built by Keras with random weights and exported as SavedModels."""

import jax
import numpy as np
import pytest

from cluster import graph

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["ResNet50", "MobileNetV2"])
def test_a_keras_model_matches_tensorflow(name, tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(96, 96, 3), classifier_activation=None
    )
    images = np.random.default_rng(0).standard_normal((4, 96, 96, 3), np.float32)
    # With its first statistics, batch norm lets the signal fade, and any result would pass.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            # At 1, TensorFlow's logits and ours alike end 2e-4 from those of float64.
            if layer.name.endswith("_3_bn"):
                layer.gamma.assign(0.25 * np.asarray(layer.gamma))
    model(images, training=True)
    expected = np.asarray(model(images))
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    model.export(tmp_path, verbose=False)

    loaded = graph.load(tmp_path)
    [input_name] = loaded.signatures["serving_default"].inputs
    for form in (loaded, graph.optimize(graph.upgrade(loaded))):
        [got] = graph.Session(form).call("serving_default", {input_name: images}).values()
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)

    serving = loaded.signatures["serving_default"]
    [output] = serving.outputs.values()
    function = jax.jit(graph.to_jax(loaded, [output.name], [serving.inputs[input_name].name]))
    assert "callback" not in str(function.trace(images).jaxpr)  # checks cost such a model nothing
    [got] = function(images)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)
