SELECT * FROM lineitem ORDER BY l_extendedprice * l_tax DESC, l_orderkey, l_linenumber LIMIT 25
