-- Five orders hold a quarter of the lines.
SELECT count(*), sum(l_quantity), max(o_totalprice) FROM lineitem JOIN orders ON l_orderkey = o_orderkey
