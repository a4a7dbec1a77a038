SELECT split_part(p_name, ' ', 1) AS colour, p_container, sum(l_extendedprice) FROM part JOIN lineitem ON l_partkey = p_partkey
WHERE l_shipmode = 'RAIL' GROUP BY 1, 2
