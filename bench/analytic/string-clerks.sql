SELECT o_clerk, o_orderpriority, count(*) AS orders, sum(o_totalprice) AS total FROM orders GROUP BY 1, 2 ORDER BY total DESC, 1, 2 LIMIT 20
