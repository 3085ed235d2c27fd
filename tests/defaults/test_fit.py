"""A model and data that do not fit give no figures."""

import numpy as np
import pytest
import torch

import uniter
from tests.defaults.conftest import datasets
from tests.prepare.support import write
from tests.support import image_arrays, logged, read_json, write_captions, write_images, write_json
from uniter.checkpoints.folder import checkpoints_of
from uniter_data import InputError, Regions, TxtTokLmdb
from uniter_model import ModelError, UniterForPretraining

pytestmark = pytest.mark.slow


def test_features_of_another_extractor(cli, refused, make_config, train, on_val, corpus, extracted):
    one, two = (datasets(corpus / "train_db", img) for img in extracted)
    val_one, val_two = (datasets(corpus / "val_db", img) for img in extracted)
    both = [*one, two[0] | {"name": "more"}]
    run = train(train_datasets=one, val_datasets=val_one)
    for keys in (
        {"train_datasets": one, "val_datasets": val_two},
        {"train_datasets": both, "val_datasets": []},
        {"train_datasets": two, "val_datasets": [], "checkpoint": str(run)},
    ):
        message = refused("pretrain", "--config", make_config("misfit", **keys))
        assert all(name in message for name in ("a/one", "b/two", "allow_mixed_extractors"))
    assert "b/two" in refused("eval-mlm", "--checkpoint", run, *on_val(img_db=extracted[1]))

    mixed = train("mixed", train_datasets=both, val_datasets=[], allow_mixed_extractors=True)
    for img_db in extracted:
        cli("eval-mlm", "--checkpoint", mixed, *on_val(img_db=img_db))


@pytest.mark.parametrize("command", [["prepare-text"], ["prepare-task", "classify"]])
def test_text_that_the_tokenizer_does_not_know(cli, refused, tmp_path, command):
    file = write(tmp_path / "in.csv", "image,text,label\n1.jpg,ሰላም ውሻ,a\n2.jpg,ድመት ሰላም,b\n")
    command = [*command, file, "--output_dir", tmp_path / "db"]
    message = refused(*command)
    assert "--tokenizer" in message and not (tmp_path / "db").exists()
    assert "--allow_unknown_tokens" in message
    cli(*command, "--allow_unknown_tokens")


def test_unknown_is_never_a_right_answer(cli, train, tmp_path):
    db = write_captions(tmp_path / "db", [([1] * 8, "0.npz")] * 40)
    data = [{"db": str(db), "tasks": "blind_mlm"}]
    run = train(train_datasets=data, val_datasets=data, num_train_steps=25, learning_rate=0.02)
    cli("eval-mlm", "--checkpoint", run, "--txt_db", db, "--output_dir", tmp_path / "out")
    figures = read_json(tmp_path / "out/metrics.json")["blind"]
    assert figures["nll"] < 0.5, "the model does answer [UNK]"
    assert figures["top1"] == figures["top5"] == logged(run, "val")[-1]["accuracy"] == 0


def test_boxes_in_pixels(trained, corpus, tmp_path):
    arrays = image_arrays(10)
    arrays["norm_bb"] *= 640
    with pytest.raises(InputError, match="fractions"):
        write_images(tmp_path / "img", {"0.npz": arrays})
    assert not (tmp_path / "img").exists()
    model = uniter.load(trained)
    features = np.zeros((10, model.runner.restored.model.img_dim), np.float16)
    with pytest.raises(InputError, match="fractions"):
        model.score("the red circle", Regions(features, arrays["norm_bb"]))


def test_heads_that_nothing_trained(cli, refused, make_config, train, on_val, trained, corpus):
    message = refused("generate", "--checkpoint", trained, *on_val()[:4])
    assert "its tasks: mlm" in message and "caption" in message
    for task in ("itm", "caption"):
        message = refused("eval-mlm", "--checkpoint", train(task, tasks=[task]), *on_val())
        assert f"its tasks: {task}" in message and "blind_mlm" in message
    validated = datasets(corpus / "val_db", corpus / "img_db", "itm")
    message = refused("pretrain", "--config", make_config(val_datasets=validated))
    assert "Train itm too" in message and "mlm" in message


def test_an_export_leaves_untrained_heads_out(cli, refused, on_val, trained, tmp_path):
    cli("export", "--checkpoint", trained, "--output_dir", tmp_path / "export")
    bare = (tmp_path / "export/model.pt").rename(tmp_path / "bare.pt")
    parts = {name.split(".")[0] for name in torch.load(bare)}
    assert parts == {"uniter", "cls"}
    model = ["--checkpoint", bare, "--model_config", tmp_path / "export/model.json"]
    assert "itm_output" in refused("eval-retrieval", *model, *on_val())
    cli("eval-mlm", *model, *on_val())  # a file that records no tasks is taken at its word


def test_vectors_are_means_unless_a_pooler_is_trained(
    cli, refused, on_val, trained, corpus, tmp_path
):
    cli("embed", "--checkpoint", trained, *on_val())
    db = TxtTokLmdb(corpus / "val_db", -1)
    first = db[db.caption_ids[0]]
    vectors = uniter.load(trained, img_db=corpus / "img_db").embed(first["raw"], first["img_fname"])
    np.testing.assert_allclose(vectors.mean, vectors.tokens[1:-1].mean(0))
    np.testing.assert_allclose(np.load(tmp_path / "out/mean.npy")[0], vectors.mean, atol=1e-4)
    with pytest.raises(InputError, match=r"Use \.mean"):
        _ = vectors.pooled
    assert "--vectors mean" in refused(
        "embed", "--checkpoint", trained, *on_val("p"), "--vectors", "pooled"
    )


def test_a_control_is_judged_by_its_last_run(cli, refused, train, on_val, trained):
    command = ["eval-mlm", "--checkpoint", trained, *on_val(), "--blind_checkpoint"]
    assert "no control" in refused(*command, train("sighted"))
    assert "control" in cli(
        *command, train("blinded", tasks=["blind_mlm"], checkpoint=str(trained))
    )


def test_a_checkpoint_that_fits_in_part(cli, refused, make_config, trained, corpus, tmp_path):
    shallow = write_json(
        tmp_path / "shallow.json", read_json(corpus / "micro.json") | {"num_hidden_layers": 1}
    )
    weights = uniter.load(trained).runner.restored.model.state_dict()
    del weights["cls.predictions.transform.dense.bias"]
    torch.save(weights, tmp_path / "part.pt")
    for name, keys in {
        "deeper": {"checkpoint": str(checkpoints_of(trained)[-1]), "model_config": str(shallow)},
        "part": {"checkpoint": str(tmp_path / "part.pt")},
    }.items():
        command = ["pretrain", "--config", make_config(name, num_train_steps=1, **keys)]
        assert "allow_partial_checkpoint" in refused(*command)
        cli(*command, "--allow_partial_checkpoint")
    with pytest.raises(ModelError, match="allow_partial=True"):
        UniterForPretraining.from_pretrained(shallow, weights)
    loaded = UniterForPretraining.from_pretrained(shallow, weights, allow_partial=True)
    assert len(loaded.load_report.concerns) == 2


@pytest.mark.parametrize(
    ("labels", "flag"),
    [(["dog", "cat", "dog|cat"], "--multi_label"), ([n / 4 for n in range(30)], "--regression")],
)
def test_labels_that_may_be_no_classes(cli, refused, tmp_path, labels, flag):
    file = write(tmp_path / "in.csv", "text,label\n" + "".join(f"a dog,{n}\n" for n in labels))
    command = ["prepare-task", "classify", file, "--output_dir", tmp_path / "db", "--overwrite"]
    assert flag in refused(*command) and not (tmp_path / "db").exists()
    cli(*command, flag)
    assert f"has {len(labels)} labels" in cli(*command, "--single_label")


@pytest.mark.parametrize("spellings", [("1", "1.0"), ("yes", "Yes"), ("ice cream", "icecream")])
def test_labels_that_differ_in_spelling(cli, refused, preparing, tmp_path, spellings):
    rows = "".join(f"a dog,{label}\n" for label in (*spellings, "other"))
    file = write(tmp_path / "in.csv", "text,label\n" + rows)
    command = ["prepare-task", "classify", file, "--output_dir", preparing.txt_db, "--overwrite"]
    assert "--similar_labels" in refused(*command)
    for choice, second in zip(("merge", "keep"), spellings):
        cli(*command, "--similar_labels", choice)
        assert [row["label"] for row in preparing.records()] == [spellings[0], second, "other"]


def test_labels_spelt_otherwise_than_the_models(cli, refused, questions, finetuned, tmp_path):
    def accuracy(db):
        cli(*questions.predicting(finetuned, db, tmp_path / db))
        return read_json(tmp_path / db / "metrics.json")["accuracy"]

    rows = [[*row[:3], row[3].title()] for row in questions.rows("val")]
    questions.prepare("titled", rows)
    assert "--similar_labels" in refused(*questions.predicting(finetuned, "titled", tmp_path / "x"))
    questions.prepare("titled", rows, "--similar_labels", "merge")
    assert accuracy("titled") == accuracy("val") > 0.5
