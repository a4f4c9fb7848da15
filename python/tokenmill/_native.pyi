import pyarrow as pa

VERSION: str

class Session:
    def run(
        self, words: list[str], rows: bytes | list[pa.RecordBatch] | None, threads: int | None, progress: bool
    ) -> tuple[list[pa.RecordBatch], str]: ...

def main(words: list[str]) -> int: ...
