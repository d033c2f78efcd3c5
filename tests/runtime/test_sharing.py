import os

from helpers import write

from rayreduce.runtime.sharing import SampleFile


def test_a_log_that_grows_within_the_second_is_still_shared(tmp_path):
    log = write(tmp_path / "log", "one\n")
    witness = SampleFile.of(str(log), str(log))
    log.write_text("one\ntwo\n")
    os.utime(log, (witness.modified, witness.modified))
    assert witness.is_here()
    log.write_text("")
    assert not witness.is_here()
