"""Files written by earlier versions of cilbench still open, and give the scores that they gave then."""

import pytest
from helpers import get_counts
from stored_files import (
    CPU_FP32,
    FIXTURES,
    INFERENCE_TOLERANCE,
    RUN_OPTIONS,
    TRAINING_TOLERANCE,
    assert_scores_close,
    get_model_path,
    install_caches,
    learn_last_class,
    load_expected_scores,
    load_stored_result,
    predict_scores,
    resume_unfinished_run,
)

import cilbench
from cilbench.methods.registry import METHODS


@pytest.mark.parametrize("method", METHODS)
def test_stored_model_predicts_and_learns_as_before(method, stored_images):
    install_caches()
    model_path, expected = get_model_path(method), load_expected_scores(method)
    assert_scores_close(predict_scores(model_path, stored_images), expected["exported"], INFERENCE_TOLERANCE)
    extended_path = learn_last_class(model_path, stored_images)
    assert_scores_close(predict_scores(extended_path, stored_images), expected["after_learn"], TRAINING_TOLERANCE)


def test_stored_dataset_and_feature_shards_reproduce_stored_result(encoded_keys):
    install_caches("features")
    [result], expected = cilbench.run("simplecil", **RUN_OPTIONS, **CPU_FP32), load_stored_result("simplecil")
    assert (result.id, get_counts(result)) == (expected.id, get_counts(expected))
    assert encoded_keys == []


def test_stored_results_keep_their_ids_and_appear_in_report():
    run_ids = [run_id for record in cilbench.report(FIXTURES / "results").records() for run_id in record["runs"]]
    assert run_ids == sorted(path.stem for path in FIXTURES.glob("results/*.json"))
    assert len(run_ids) == 2


def test_finished_checkpoint_exports(stored_images):
    install_caches("checkpoints")
    scores = predict_scores(cilbench.export(load_stored_result("drl"), "model.safetensors"), stored_images)
    assert_scores_close(scores, load_expected_scores("checkpoints")["finished"], INFERENCE_TOLERANCE)


def test_unfinished_checkpoint_resumes_at_its_epoch(stored_images):
    install_caches("checkpoints")
    result, trained_epochs = resume_unfinished_run()
    assert trained_epochs == [1, 0, 1]  # the second epoch of stage 2, then stage 3
    scores = predict_scores(cilbench.export(result, "model.safetensors"), stored_images)
    assert_scores_close(scores, load_expected_scores("checkpoints")["unfinished"], TRAINING_TOLERANCE)
