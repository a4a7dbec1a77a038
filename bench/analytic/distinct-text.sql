SELECT o_orderstatus, count(DISTINCT o_comment) FROM orders WHERE o_orderdate >= DATE '1996-01-01' GROUP BY o_orderstatus
