from pathlib import Path

CONFIG = Path(__file__).parents[2] / "configs" / "saved_model.yaml"


def test_each_host_runs_its_share_and_all_get_the_whole_result(podslice_job, capsys):
    results = podslice_job(CONFIG).run_program()
    assert [each["steps"].tolist() for each in results] == [[0, 1, 7, 8, 16, 19, 111, 118]] * 3
    assert "[host 2] ran 2 rows" in capsys.readouterr().out
