"""Labels in a table, as spreadsheets save it. Columns are found by what they hold, and then by their names."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_text, spreadsheet_text
from lightning_autonet.data.sources.folders import Item, split_named
from lightning_autonet.data.sources.listing import Listing, require_distinct
from lightning_autonet.data.sources.tree import IMAGE_SUFFIXES, Folder

TABLE_SUFFIXES = (".csv", ".tsv")
DELIMITERS = ",;\t|"
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category", "target", "species", "breed", "diagnosis", "dx")
FILE_COLUMN = re.compile(r"(image|img|file|photo|picture|path|id).*|.*(file|filename|path|id)")
GROUP_COLUMNS = [f"{name}{end}" for name in ("group", "patient", "subject", "lesion") for end in ("", "id")]
OTHER_SPLIT_COLUMNS = ("set", "subset", "partition", "dataset", "usage")
MISSING = ("", "#N/A", "N/A", "NA", "NaN", "nan", "NULL", "#REF!", "#VALUE!")
ONE, ZERO = {"1", "1.0"}, {"0", "0.0", ""}
ROWS_TO_PROBE = 500
Row = tuple[int, list[str]]  # the line's number, and its cells


class FileIndex:
    """Finds images by path, by name, or by name without its ending; failing that, in any case and zero padding."""

    def __init__(self, files: Sequence[str]) -> None:
        self.by_name: dict[str, list[str]] = defaultdict(list)
        for file in files:
            self.by_name[_loose_name(file.replace("\\", "/").rpartition("/")[2])].append(file)

    def find(self, cell: str) -> list[str]:
        *folders, name = cell.replace("\\", "/").split("/")
        files = self.by_name.get(_loose_name(name), [])
        if len(files) > 1:
            agreement = [_agreement(file, folders, name) for file in files]
            files = [file for file, score in zip(files, agreement, strict=True) if score == max(agreement)]
        return files


def _loose_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name).casefold()
    stem = name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name
    number = stem.removesuffix(".0")  # spreadsheets turn 007 into 7, and pandas into 7.0
    return number.lstrip("0") or "0" if number.isdecimal() else stem


def _agreement(file: str, folders: list[str], name: str) -> tuple[int, bool, bool]:
    *parents, own = unicodedata.normalize("NFC", file).replace("\\", "/").split("/")
    pairs = zip(reversed(parents), reversed(folders), strict=False)
    shared = next((n for n, (a, b) in enumerate(pairs) if a.casefold() != b.casefold()), len(folders))
    return shared, own == name, own.rpartition(".")[0] == name


class Table:
    def __init__(self, path: Path, index: FileIndex) -> None:
        if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
            raise InputError(f"{path} is a workbook. Save its sheet as CSV (UTF-8), and give that file.")
        self.path, self.index = path, index
        text = read_text(path)
        delimiter = max(DELIMITERS, key=lambda candidate: self._fitness(text, candidate))
        if not self._fitness(text, delimiter)[0] and self._fitness(text, " ")[0]:  # a list, as ImageNet's
            delimiter = " "
        try:
            rows = _rows(text, delimiter)
        except csv.Error as error:
            raise InputError(f"{path} is not a valid table: {error}. Save it as CSV.") from error
        matches = self._matches(rows)
        if not matches:
            raise InputError(f"No column of {path} names images in the folder. Check the table, and --data.root.")

        first = next(place for place, (_, cells) in enumerate(rows) if any(map(index.find, cells)))
        above = [place for place in range(first) if sum(map(bool, rows[place][1])) > 1]  # titles fill one cell
        named = [place for place in above if any(map(_is_column_name, rows[place][1]))]
        unsure = [place for place in above if not any(c.lower().endswith(IMAGE_SUFFIXES) for c in rows[place][1])]
        header = named[-1] if named else unsure[-1] if unsure else None
        self.header = [] if header is None else rows[header][1]
        self.rows = rows[min([first, *above]) if header is None else header + 1 :]
        self.rows = [row for row in self.rows if row[1] != self.header]  # as where two tables were joined
        # Row numbers match images that are named by number, so a column of whole file names comes first.
        self.file_column = max(matches, key=lambda column: (matches[column], self._is_file_column(column)))

    def _matches(self, rows: Sequence[Row]) -> Counter[int]:
        """For each column, how many different images its first cells name. Names with an ending count double."""
        cells = {(column, cell) for _, row in rows[:ROWS_TO_PROBE] for column, cell in enumerate(row)}
        found = [(column, cell) for column, cell in cells if cell and self.index.find(cell)]
        return Counter(column for column, cell in found for _ in range(1 + cell.lower().endswith(IMAGE_SUFFIXES)))

    def _fitness(self, text: str, delimiter: str) -> tuple[int, int]:
        with suppress(csv.Error):
            rows = [row for row in _rows(text, delimiter, ROWS_TO_PROBE) if len(row[1]) > 1]
            return max(self._matches(rows).values(), default=0), len(rows)
        return 0, 0

    def _is_file_column(self, column: int) -> bool:
        return column < len(self.header) and bool(FILE_COLUMN.fullmatch(_plain(self.header[column])))

    def column(self, *names: str) -> int | None:
        """Return the index of the column with one of these titles, preferring the earlier names, or None."""
        for name in map(_plain, names):
            places = [n for n, title in enumerate(self.header) if _plain(title) == name and n != self.file_column]
            if len(places) > 1:
                raise InputError(f"{self.path} has two columns named {self.header[places[0]]!r}. Rename one.")
            if places:
                return places[0]
        return None

    def split_column(self) -> int | None:
        """Find the column of splits. One with a vague title, such as "dataset", must also hold a split's name."""
        others = (self.column(name) for name in OTHER_SPLIT_COLUMNS)
        with_splits = (column for column in others if any(split_named(_at(cells, column)) for _, cells in self.rows))
        return next(with_splits, None) if (column := self.column("split")) is None else column

    def cells(self, column: int) -> list[str]:
        return [_at(cells, column) for _, cells in self.rows]

    def labels(self, taken: Sequence[int | None]) -> list[str]:
        """Return each row's label: from a column titled as labels are, the only unused column, or one-hot columns."""
        if (column := self.column(*LABEL_COLUMNS)) is not None:
            return self.cells(column)
        filled = {column for _, cells in self.rows for column, cell in enumerate(cells) if cell}
        unnamed = {place for place, title in enumerate(self.header) if not title}  # such as pandas's index
        others = filled - {self.file_column} - unnamed
        free = sorted(others - set(taken) or others)
        if len(free) > 1 and free[-1] < len(self.header) and all(set(self.cells(n)) <= ONE | ZERO for n in free):
            return [self._marked(line, cells, free) for line, cells in self.rows]
        if len(free) != 1:
            raise InputError(
                f"Cannot tell which column of {self.path} holds the labels; its first row is "
                f"{self.header or self.rows[0][1]}. Give the table a header, and name that column label."
            )
        return self.cells(free[0])

    def _marked(self, line: int, cells: list[str], columns: list[int]) -> str:
        names = [self.header[column] for column in columns if _at(cells, column) in ONE]
        if len(names) > 1:
            raise InputError(f"Line {line} of {self.path} marks both {names[0]} and {names[1]}. Give it one class.")
        return names[0] if names else ""


def _rows(text: str, delimiter: str, count: int | None = None) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [_cell(cell) for cell in cells]) for cells in islice(reader, count))
    return [row for row in rows if any(row[1])]


def _cell(text: str) -> str:
    text = unicodedata.normalize("NFC", text.strip().strip("\ufeff\u200b"))
    return text[1:] if text[:1] == "'" and spreadsheet_text(text[1:]) == text else text


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title).casefold()


def _is_column_name(cell: str) -> bool:
    return _plain(cell) in LABEL_COLUMNS


def list_table(path: Path, root: Folder, group_by: str | None) -> Listing:
    table = Table(path, FileIndex(root.all_files))
    split_column = table.split_column()
    group_column = table.column(*(GROUP_COLUMNS if group_by == "auto" else [group_by])) if group_by else None
    if group_by not in (None, "auto", "folder") and group_column is None:
        raise InputError(f"{path} has no column {group_by!r} to group by. It has: {', '.join(table.header)}.")
    labels = table.labels([split_column, group_column])
    if table.header and group_by == "auto" and group_column is not None and table.cells(group_column) == labels:
        group_column = None  # as where each subject is a class

    splits: dict[str, list[Item]] = {"train": []}
    listed: dict[str, tuple[int, str, str]] = {}
    left_out: dict[str, list[str]] = defaultdict(list)
    for (line, cells), file, label in zip(table.rows, _files_of(table), labels, strict=True):
        part, group = _at(cells, split_column), _at(cells, group_column)
        if table.header and any(cells[len(table.header) :]):
            raise InputError(f"Line {line} of {path} has more cells than the header. Put its label in quotes.")
        split = split_named(part) if part else "train"
        if file is None:
            left_out[f"in {path.name} but not in the folder"].append(f"{_at(cells, table.file_column)!r} (line {line})")
        elif split not in ("train", "val", "test") and part != "unused":
            raise InputError(f"Line {line} of {path} has the split {part!r}. Use train, val, test or unused.")
        elif (earlier := listed.setdefault(file, (line, label, part)))[1:] != (label, part):
            raise InputError(f"Lines {earlier[0]} and {line} of {path} disagree about {file}. Keep one of them.")
        elif label in MISSING or split is None:
            left_out[f"with no label in {path.name}" if split else f"marked unused in {path.name}"].append(file)
        elif earlier[0] == line:
            group = str(Path(file).parent) if group_by == "folder" else group
            splits.setdefault(split, []).append((file, label, None if group in MISSING else group))
    if unlisted := [file for file in root.all_files if file not in listed]:
        left_out[f"that {path.name} does not list"] = unlisted
    if 2 * len(listed) < len({_at(cells, table.file_column) for _, cells in table.rows}):
        raise InputError(f"Most images that {path} lists are not under {root.path}. Check --data.root.")

    notes = [f"{counted(len(items), 'image')} {reason}: {first_few(items, 3)}" for reason, items in left_out.items()]
    if not any(splits.values()):
        raise InputError(f"{path} gives no image a label: there are {notes[0]}. Fill in its label column.")
    origins = dict.fromkeys(splits, path.name)
    if split_column is None:
        splits, origins = _splits_by_folder(splits["train"])
    listing = Listing.of({split: sorted(items) for split, items in splits.items()}, origins=origins, notes=notes)
    require_distinct(listing.names)
    return listing


def _splits_by_folder(items: list[Item]) -> tuple[dict[str, list[Item]], dict[str, str]]:
    """Split the items by their folders, if those are such as train/ and test/. Also return each split's folder."""
    folders = {os.path.dirname(file) for file, _, _ in items}  # noqa: PTH120 (a Path for each file is slow)
    top = Path(os.path.commonpath(folders)) if folders else Path()
    names = {folder: (*Path(folder).relative_to(top).parts, "")[0] for folder in folders}
    split_of = {name: str(split_named(name, strictly=True)) for name in sorted(set(names.values()))}
    if not {"train"} < set(split_of.values()) <= {"train", "val", "test"}:
        return {"train": items}, {}
    splits: dict[str, list[Item]] = {"train": []}
    for item in items:
        splits.setdefault(split_of[names[os.path.dirname(item[0])]], []).append(item)  # noqa: PTH120
    return splits, {split: f"{name}/" for name, split in split_of.items()}


def _at(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _files_of(table: Table) -> list[str | None]:
    """Find each row's file, or None.

    If a name fits several, as with train/1.png and test/1.png, the folder that has most of the table's names wins.
    """
    found = [table.index.find(cell) if (cell := _at(cells, table.file_column)) else [] for _, cells in table.rows]
    if any(len(files) > 1 for files in found):
        hits = Counter(folder for files in found for folder in {Path(file).parent for file in files})
        own_split = split_named(table.path.stem) or "train"
        rank = {folder: (count, own_split in map(split_named, folder.parts[-2:])) for folder, count in hits.items()}
        best, *others = sorted(rank, key=rank.__getitem__, reverse=True)
        if not (others and rank[others[0]] == rank[best]) and hits[best] >= 0.9 * sum(map(bool, found)):
            found = [[file for file in files if Path(file).parent == best] for files in found]
    for (line, _), files in zip(table.rows, found, strict=True):
        if len(files) > 1:
            raise InputError(f"Line {line} of {table.path} may mean {files[0]} or {files[1]}. Give its whole path.")
    return [files[0] if files else None for files in found]


def tables_in(root: Folder) -> list[Path]:
    """Find the CSV and TSV files at the top of a folder, or just inside a single wrapper folder."""
    folders = [root, *(root.children if len(root.filled) == 1 else [])]
    return [Path(file) for folder in folders for file in folder.other_files if file.lower().endswith(TABLE_SUFFIXES)]


def refuse_if_a_table_disagrees(root: Folder, listing: Listing) -> None:
    """Refuse folders such as part1/ and part2/ as classes, if a table beside them gives their images mixed labels."""
    folder_of = dict(zip(listing.keys, listing.labels, strict=True))
    for path in tables_in(root):
        labels_in: dict[str, Counter[str]] = defaultdict(Counter)
        with suppress(InputError):  # a table of something else
            table = Table(path, FileIndex(listing.keys))
            column = table.column(*LABEL_COLUMNS)
            for (_, cells), file in zip(table.rows, _files_of(table), strict=True):
                if file and _at(cells, column):
                    labels_in[folder_of[file]][_at(cells, column)] += 1
        for folder, labels in labels_in.items():
            if max(labels.values()) < 0.9 * labels.total():
                raise InputError(
                    f"{path} gives several labels to the images in the folder {folder}, so the folders may not be "
                    f"the classes. Add --data.labels {path} to use the table, or move it away to use the folders."
                )
