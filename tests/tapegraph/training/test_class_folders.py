from pathlib import PureWindowsPath

from tapegraph.training.class_folders import find_class_folders, in_name_order


def test_classes_and_files_have_one_order_on_every_system(tmp_path):
    names = ["Zebra/B.png", "Zebra/a/z.png", "Zebra/a.png", "_other/a.png", "ant/a.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    files = find_class_folders(tmp_path).files

    assert [path.relative_to(tmp_path).as_posix() for paths in files.values() for path in paths] == names
    assert [path.as_posix() for path in in_name_order(map(PureWindowsPath, reversed(names)))] == names
