from collections.abc import Callable

import pyarrow as pa

VERSION: str

class Session:
    def __init__(self, model: object = None) -> None: ...
    @staticmethod
    def for_one_job() -> Session: ...
    def run(
        self,
        command: str,
        data: list[str],
        keywords: dict[str, object],
        rows: bytes | list[pa.RecordBatch] | None,
        threads: int | None,
        progress: bool,
        show_progress: Callable[[str], None] | None,
    ) -> list[tuple[list[pa.RecordBatch], str]]: ...

def flags(command: str) -> list[tuple[str, str]]: ...
def main(words: list[str]) -> int: ...
