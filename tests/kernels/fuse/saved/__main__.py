from tests.kernels.fuse.saved import FOLDER, PROGRAMS, text_of

for name in PROGRAMS:
    (FOLDER / f"{name}.hlo").write_text(text_of(name))
