"""Each network method's loss against plain NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, log_softmax, logsumexp, softmax
from scipy.stats import norm

from tests.helpers import apply_dense, apply_relu, create_blobs, create_method, create_task
from tfcl import Learner
from tfcl.layers.vae import Gaussian
from tfcl.training.keys import create_key, fold_in_key
from tfcl.training.state import collect_variables, copy_weights

KEY = create_key(3)


def compute_binary_cross_entropy(x, logits):
    return -(x * np.log(expit(logits)) + (1 - x) * np.log(expit(-logits))).sum(1)


def compute_normal_log_density(z, mean, log_variance):
    return norm.logpdf(z, mean, np.exp(log_variance / 2)).sum(-1)


def draw_noise(shape, key=KEY):
    return tf.random.stateless_normal(shape, key).numpy()


@pytest.fixture
def x(rng):
    return np.float32(rng.random((8, 6)))


def test_dgr_generator_loss_matches_numpy(x):
    method = create_method("dgr", encoder=(5,), decoder=(5,), latent=3)
    y = np.arange(8) % 4
    labels = np.eye(4, dtype=np.float32)[y]
    encoder = method.encoder
    decoder = method.decoder
    hidden = apply_relu(
        apply_dense(
            encoder.hidden.layers[0],
            np.hstack([x, apply_relu(apply_dense(encoder.embedding.layers[0], labels))]),
        )
    )
    mean = apply_dense(encoder.head.mean, hidden)
    log_variance = apply_dense(encoder.head.spread, hidden)
    z = np.hstack(
        [
            mean + np.exp(log_variance / 2) * draw_noise((8, 3)),
            apply_relu(apply_dense(decoder.embedding.layers[0], labels)),
        ]
    )
    logits = apply_dense(decoder.body.layers[1], apply_relu(apply_dense(decoder.body.layers[0], z)))
    expected = (
        compute_binary_cross_entropy(x, logits)
        + (mean**2 + np.exp(log_variance) - log_variance - 1).sum(1) / 2
    )
    np.testing.assert_allclose(method.compute_generator_losses(KEY, x, y), expected, rtol=1e-5)


@pytest.mark.parametrize("reconstruction", ["cross_entropy", "squared"])
@pytest.mark.parametrize("name", ["bir", "ltp"])
def test_bir_and_ltp_losses_match_numpy(name, reconstruction, x, rng):
    method = create_method(
        name,
        known=(2, 3),
        hidden=(5,),
        latent=3,
        batch_size=4,
        gating=0.3,
        reconstruction=reconstruction,
    )
    method._current_weight.assign(0.3)
    vae = method.vae
    soft_labels = softmax(rng.normal(size=(4, 2)), 1)
    labels = np.float32(np.vstack([np.eye(4)[[2] * 4], np.pad(soft_labels, ((0, 0), (0, 2)))]))
    teacher_latent = Gaussian(*np.float32(rng.normal(size=(2, 4, 3))))

    def encode(x):
        hidden = apply_relu(apply_dense(vae.encoder.layers[0], x))
        return (
            apply_dense(vae.head.mean, hidden),
            apply_dense(vae.head.spread, hidden),
            apply_dense(vae.classifier, hidden),
        )

    mean, log_variance, logits = encode(x)
    z = mean + np.exp(log_variance / 2) * draw_noise((8, 3))
    decoded = apply_dense(
        vae.output,
        apply_relu(apply_dense(vae.decoder["0"], z) * (labels @ vae.gates["0"].open.numpy())),
    )
    is_squared = reconstruction == "squared"
    error = (
        np.square(x - decoded).mean(1) / 2
        if is_squared
        else compute_binary_cross_entropy(x, decoded) / 6
    )
    log_priors = compute_normal_log_density(
        z[:, None], vae.prior.means.numpy(), vae.prior.log_variances.numpy()
    )
    vae_losses = (
        error
        + (compute_normal_log_density(z, mean, log_variance) - logsumexp(log_priors, 1, labels)) / 6
    )
    current_loss = np.mean(vae_losses[:4] - log_softmax(logits[:4, :3], 1)[:, 2])
    replay_loss = np.mean(
        vae_losses[4:] - 4 * (soft_labels * log_softmax(logits[4:, :3] / 2, 1)[:, :2]).sum(1)
    )
    if name == "ltp":
        reencoded = encode(decoded[:4] if is_squared else expit(decoded[:4]))
        current_loss += (
            np.square(mean[:4] - reencoded[0]).mean() / 2
            + np.square(log_variance[:4] - reencoded[1]).mean() / 2
        )
        replay_loss += (
            np.square(mean[4:] - teacher_latent.mean).mean() / 2
            + np.square(log_variance[4:] - teacher_latent.log_variance).mean() / 2
        )
    actual = method.compute_loss(KEY, tf.constant(x), tf.constant(labels), teacher_latent)
    assert float(actual) == pytest.approx(0.3 * current_loss + 0.7 * replay_loss, rel=1e-5)


def test_cycling_encodes_samples_and_decodes_with_the_drawn_class():
    vae = create_method("ltp", hidden=(5,), latent=3).vae
    class_ids = tf.constant([0, 1, 3])
    z = vae.encode(vae.generate(class_ids, KEY, 1))[0].draw(fold_in_key(KEY, 1))
    np.testing.assert_allclose(
        vae.generate(class_ids, KEY, 2),
        tf.sigmoid(vae.decode(z, tf.one_hot(class_ids, 4))),
        rtol=1e-5,
    )


def test_folded_encoder_gives_the_same_cycles_as_the_full_encoder():
    options = {"hidden": (7, 5), "latent": 3, "gating": 0.3, "iterations": 5, "batch_size": 8}
    learner = Learner("ltp", reconstruction="squared", **options)
    method = learner.partial_fit(*create_blobs([0, 1])).partial_fit(*create_blobs([2])).method_
    class_ids = tf.constant([0, 1, 1])
    assert method._folded_encoder
    np.testing.assert_allclose(
        method._teacher.generate(class_ids, KEY, 3, method._folded_encoder),
        method._teacher.generate(class_ids, KEY, 3),
        atol=1e-6,
    )


def test_ltp_without_latent_losses_and_cycles_equals_bir():
    common_options = {"hidden": (8,), "latent": 2, "iterations": 10, "batch_size": 8}
    disabled_options = {"latent_matching": False, "latent_distillation": False, "cycles": 0}
    bir, ltp = (
        learner.partial_fit(*create_blobs([0, 1]))
        .partial_fit(*create_blobs([2]))
        .predict_proba(create_blobs([0])[0])
        for learner in (
            Learner("bir", **common_options),
            Learner("ltp", **common_options, **disabled_options),
        )
    )
    np.testing.assert_array_equal(bir, ltp)


def test_lwf_loss_matches_numpy(x):
    method = create_method("lwf", known=(2, 3), hidden=(5,))
    logits = method.network(x).numpy()[:, :3]
    teacher_logits = method._teacher(x).numpy()[:, :2]
    expected = -log_softmax(logits, 1)[:, 2] - (
        softmax(teacher_logits / 2, 1) * log_softmax(logits / 2, 1)[:, :2]
    ).sum(1)
    actual = method.losses(x, np.full(8, 2), method.mask_logits(method.network(x)))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_fisher_squares_the_gradient_of_each_sample_and_class(x):
    method = create_method("ewc", known=(0, 3), hidden=(5, 4))
    weights = collect_variables(method.network)
    expected = dict.fromkeys(weights, 0)
    for sample in x:
        for class_id in range(3):
            with tf.GradientTape() as tape:
                log_p = tf.nn.log_softmax(method.network(sample[None])[0, :3])[class_id]
            for name, gradient in tape.gradient(log_p, weights).items():
                expected[name] += np.exp(log_p) * gradient**2 / len(x)
    for name, fisher in method.compute_fisher(x).items():
        np.testing.assert_allclose(fisher, expected[name], atol=1e-6)


def test_ewc_penalty_is_the_sum_over_tasks(x):
    method = create_method("ewc", hidden=(5,), iterations=5, learning_rate=0.05)
    name = "logits.kernel"
    terms = []
    weight = collect_variables(method.network)[name]
    for task in (create_task(x, np.arange(8) % 2), create_task(1 - x, 2 + np.arange(8) % 2, 2)):
        method.fit_task(task)
        terms.append((method.compute_fisher(task.x)[name], weight.numpy()))
    weight.assign(weight + 0.3)
    expected = sum(100 * fisher * (weight.numpy() - anchor) for fisher, anchor in terms)
    np.testing.assert_allclose(method.penalty.compute_gradients()[name], expected, atol=1e-4)


def test_si_importance_equals_the_normalized_path_integral(x):
    method = create_method("si", known=(0, 2), hidden=(5,), learning_rate=0.05)
    name = "hidden_0.kernel"
    weight = collect_variables(method.network)[name]
    y = np.arange(8) % 2
    importance = 0
    for _ in range(2):
        start = weight.numpy()
        path_integral = 0
        with method.penalty.track_task():
            for _ in range(3):
                before = weight.numpy()
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(
                        method.losses(x, y, method.mask_logits(method.network(x)))
                    )
                    loss += 5 * tf.reduce_sum(importance * tf.square(weight - start))
                gradient = tape.gradient(loss, weight)
                method.step(KEY, x, y, 1.0)
                path_integral -= gradient * (weight.numpy() - before)
        importance += path_integral / (np.square(weight.numpy() - start) + 0.1)
        np.testing.assert_allclose(method.penalty.importance[name], importance, atol=1e-6)


def test_bir_si_penalizes_only_the_encoder_and_classifier():
    importances = create_method("bir_si", hidden=(5,), latent=2).penalty.importance
    assert {name.split(".")[0] for name in importances} == {"encoder", "classifier"}


def test_mir_generator_loss_matches_numpy(x, monkeypatch):
    monkeypatch.setattr("tfcl.methods.replay.mir._apply_dropout", lambda x, rate, key: x)
    vae = create_method("mir").vae
    hidden = apply_relu(apply_dense(vae.encoder, x))
    mean = apply_dense(vae.head.mean, hidden)
    log_variance = np.log(np.log1p(np.exp(apply_dense(vae.head.spread, hidden))))
    z = mean + np.exp(log_variance / 2) * draw_noise((8, 50))
    expected = compute_binary_cross_entropy(
        x, apply_dense(vae.output, apply_relu(apply_dense(vae.decoder, z)))
    ) + 0.4 * (
        compute_normal_log_density(z, mean, log_variance) - compute_normal_log_density(z, 0, 0)
    )
    np.testing.assert_allclose(vae.compute_losses(x, 0.4, KEY), expected, rtol=1e-4)


def test_mir_retrieval_objective_matches_numpy(rng):
    method = create_method("mir", known=(2, 3))
    z = np.float32(rng.normal(size=(5, 50)))
    previous_latents = np.float32(rng.normal(size=(4, 5, 50)))
    x = method._teacher_vae.generate(z)

    def apply_gated_layer(layer, x, activation):
        outputs = apply_dense(layer.dense, x)
        return activation(outputs[:, ::2]) * expit(outputs[:, 1::2])

    teacher_logits, virtual_logits = (
        apply_gated_layer(
            network.head, apply_gated_layer(network.hidden, x.numpy(), apply_relu), np.asarray
        )
        for network in (method._teacher_classifier, method._virtual_classifier)
    )
    p = softmax(teacher_logits[:, :2], 1)
    interference = -(p * log_softmax(virtual_logits[:, :3], 1)[:, :2]).sum(1)
    expected = (
        np.mean(0.1 * interference + (p * np.log(p)).sum(1))
        + np.square(z - previous_latents[:2]).mean()
    )
    assert float(
        method.compute_retrieval_objective(
            z, previous_latents, 2, method.compute_classifier_interference
        )
    ) == pytest.approx(expected, rel=1e-5)


def test_mir_retrieved_samples_have_higher_interference_than_random_samples(digits):
    old = digits.train.select_classes((0, 1, 2))
    new = digits.train.select_classes((3,))
    learner = Learner("mir", samples=800, interference=5, rounds=3).partial_fit(old.x, old.y)
    method = learner.method_
    method.known_before.assign(3)
    method.known.assign(4)
    copy_weights(method.classifier, method._teacher_classifier)
    copy_weights(method.vae, method._teacher_vae)
    retrieved = method.retrieve_for_classifier(
        learner.transform(new.x[:10]), tf.one_hot([3] * 10, 16), KEY
    )

    def compute_mean_interference(x):
        return np.mean(
            method.compute_classifier_interference(
                x, tf.nn.softmax(method._compute_teacher_logits(x))
            )
        )

    assert compute_mean_interference(retrieved) > 1.1 * compute_mean_interference(
        method.sample(300, KEY)
    )


def test_a_strong_si_penalty_stays_finite_over_many_tasks():
    learner = Learner("si", hidden=(8,), iterations=30, batch_size=8, strength=1e8)
    for label in range(0, 24, 2):
        learner.partial_fit(*create_blobs([label, label + 1]))
    max_importance = max(
        np.abs(variable.numpy()).max() for variable in learner.method_.penalty.importance.values()
    )
    assert max_importance == pytest.approx(1e4)
