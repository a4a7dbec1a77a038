SELECT a.l_shipmode, b.l_shipmode AS other, count(*) FROM lineitem a JOIN lineitem b ON a.l_orderkey = b.l_orderkey AND a.l_linenumber + 1 = b.l_linenumber
WHERE a.l_quantity > 45 GROUP BY 1, 2
