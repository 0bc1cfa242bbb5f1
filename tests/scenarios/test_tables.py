"""CSV files as people and spreadsheets save them."""

import datetime

import pytest

from keras_conceptor.scenarios import read_table

pytestmark = pytest.mark.tensorflow_only
COLUMNS = {"text": str, "temp": float, "count": int}


def read(folder, text, columns=COLUMNS, **options):
    (folder / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    table = read_table(folder / "a.csv", columns, **options)
    return {name: column.tolist() for name, column in table.items()}


@pytest.mark.parametrize(
    "text",
    [
        'text,temp,count\n"Café, please",0.25,1200\nNA,3,4\n',
        "\ufeffMy title\r\n\r\n Count ,id,TEXT,Temp,\r\n"
        '"1,200",1,"Café, please",.25,\r\n,,,,\r\n4,2,NA,3,',
        "text;temp;count\nCafé, please;0,25;1.200\n\ntext;temp;count\nNA;3;4\n",
        '"text"\t"temp"\t"count"\rCafé,\xa0please\t0.25\t1200.0\rNA\t3\t4\r',
    ],
)
def test_forms_of_one_table(tmp_path, text):
    assert read(tmp_path, text) == {
        "text": ["Café, please", "NA"],
        "temp": [0.25, 3],
        "count": [1200, 4],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,heat,count\na,1,2", r"columns \['temp'\].*'heat'"),
        ("text,temp,Temp,count\na,1,2,3", "Several columns are named 'temp'"),
        ("text,temp,count\n", "no rows"),
        ("text,temp,count\n\na,,2", "Line 3 has no 'temp'"),
        ("text,temp,count\na, b,1,2", "Line 2 has 4 cells.*quotes"),
        ('text,temp,count\n"a,1,2\nb,1,2', "Line 2 cannot be read.*quote"),
        ("text,temp,count\na,nan,2", "Line 2 has 'nan' as 'temp'"),
        ("text,temp,count\na,1,2.5", "Line 2 has '2.5' as 'count'"),
        ("text;temp;count\na;1,250;2", "Line 2 has '1,250'.*`decimal`"),
        ("text,temp,count\né,1,2".encode("cp1252"), "`encoding`"),
    ],
)
def test_a_doubt_names_its_place_and_the_fix(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"a.csv.*{message}"):
        read(tmp_path, text)


def test_arguments_settle_it(tmp_path):
    text = "day;é\n2011-01-02;1,250".encode("cp1252")
    columns = {"day": datetime.date.fromisoformat, "é": float}
    table = read(tmp_path, text, columns, decimal=",", encoding="cp1252")
    assert table == {"day": [datetime.date(2011, 1, 2)], "é": [1.25]}
