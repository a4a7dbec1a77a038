SELECT month, l_shipmode, quantity, sum(quantity) OVER (PARTITION BY l_shipmode ORDER BY month) AS so_far
FROM (SELECT extract(year FROM l_shipdate) * 100 + extract(month FROM l_shipdate) AS month, l_shipmode, sum(l_quantity) AS quantity FROM lineitem GROUP BY 1, 2)
