import numpy as np
import pytest

import pnp_sv as ps

EXPECTED = [[20.5, 10], [40, 1030.25], [60, 50]]


@pytest.mark.parametrize(
    "text",
    [
        "10,20.5\n1030.25,40\n50,60\n",
        "10 20.5\r\n  1030.25   40\r\n50 60",
        "1.0e+01 2.05e+01\n1.03025e3 4e1\n5e1 6e1\n",
        "# x y\n10 20.5\n1030.25 40\n50 60\n",
        " ,Area,X,Y,Slice\n1,0,10,20.5,1\n2,0,1030.25,40,1\n3,0,50,60,1\n",
        " ,Label,X,Y,Slice\n1,a b,50,60,3\n2,c,10,20.5,1\n3,d,1030.25,40,2\n",
        "X,Y,Slice\n50,60,3.0\n10,20.5,1.0\n1030.25,40,2.0\n",
        "X;Y;Slice\n50;60;3,00\n10;20,5;1,00\n1030,25;40;2,00\n",
        "X\tY\n10.000\t20.500\n1030.250\t40.000\n50.000\t60.000\n",
        "X;Y\n10,000;20,500\n1030,250;40,000\n50,000;60,000\n",
        "row,col\n20.5,10\n40,1030.25\n60,50\n",
        "y (px)\tx (px)\n20,5\t10\n40\t1030,25\n60\t50\n",
        "PSF positions, 3 May;;\n;;\nx;y;\n10;20,5;\n\n1030,25;40;\n;;\n50;60;\n",
        "Positions of the beads\n10;20,5\n1030,25;40\n50;60\n",
        "Run 3 2024\nx,y\n10,20.5\n1030.25,40\n50,60\n",
        'sep=,\n"x","y"\n"10","20,5"\n"1030,25","40"\n"50","60"\n',
        "10 20,5\n1030,25 40\n50 60\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tables_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "p.csv").write_bytes(text.encode(encoding))
    np.testing.assert_array_equal(ps.read_positions(tmp_path / "p.csv"), EXPECTED)


@pytest.mark.parametrize(
    ("label", "code_page"),
    [
        ("±…°", "cp1252"),
        ("łóżko", "cp1250"),
        ("Шарик", "cp1251"),
        ("位置", "cp932"),
        ("±😀", "utf-8"),
    ],
)
@pytest.mark.parametrize("encoding", [None, "utf-8-sig", "utf-16"])
def test_labels_in_any_language_do_no_harm(tmp_path, label, code_page, encoding):
    (tmp_path / "p.csv").write_text(f"x,{label},y\n1,{label},2\n", encoding or code_page)
    np.testing.assert_array_equal(ps.read_positions(tmp_path / "p.csv"), [[2, 1]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no two columns"),
        ("x,y\n", "no positions"),
        ("1,10,20\n2,30,40\n", "3 cells"),
        ("u,v\n1,2\n", "which of"),
        ("x,y\n1,2\n3,n/a\n", "line 3 has 'n/a'"),
        ("x,y\n#VALUE!,2\n3,4\n", "line 2"),
        (",2\n3,4\n", "line 1 has one number"),
        ("x,y\n1,5,2,5\n", "more cells"),
        ("x;y\n796;12\n1,024;12\n", "ambiguous"),
        ('x,y\n"1,200","2,400"\n', "line 2 has 2,400"),
        ('x,y\n20.5,3\n"1,200",7.25\n', "line 3 has 1,200"),
        ("x;y\n20,5;3\n-1.200;7,25\n", "line 3 has -1.200"),
        ("X (µm),Y (µm)\n1,2\n", "in pixels"),
        ("x,y,row,col\n1,2,3,4\n", "both"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        ps.read_positions(tmp_path / "p.csv")


@pytest.mark.parametrize(
    "text", ["1 2 3\n4 5 6\n", "z (planes),x,y\n3,1,2\n6,4,5\n", "plane;row;col\n3;2;1\n6;5;4\n"]
)
def test_depths_are_read_when_asked_for(tmp_path, text):
    (path := tmp_path / "p.csv").write_text(text, encoding="utf-8")
    np.testing.assert_array_equal(ps.read_positions(path, depth=True), [[3, 2, 1], [6, 5, 4]])
    path.write_text("x,y,z (µm)\n1,2,3\n", encoding="utf-8")
    np.testing.assert_array_equal(ps.read_positions(path), [[2, 1]])
    with pytest.raises(ValueError, match="in pixels"):
        ps.read_positions(path, depth=True)
