SELECT l_shipinstruct, count(DISTINCT l_suppkey), count(DISTINCT l_commitdate), sum(l_quantity) FROM lineitem GROUP BY l_shipinstruct
