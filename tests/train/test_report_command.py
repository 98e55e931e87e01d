import json

from qatsync.cli import main


def test_a_checkpoint_needs_no_other_argument(finished, tmp_path, capsys):
    paths = [tmp_path / "new" / "r.json", tmp_path / "r.html"]
    flags = [word for path in paths for word in ("-o", str(path))]
    assert main(["report", str(finished / "checkpoint.pth"), *flags]) == 0
    saved = json.loads(paths[0].read_text())
    assert 0 < saved["output_error"] < 0.1
    assert max(row["clipped"] for row in saved["rows"]) < 0.05  # the images are normalised alike
    assert saved["rows"][0]["name"] in capsys.readouterr().out
    assert paths[1].read_text().startswith("<!doctype html>")
