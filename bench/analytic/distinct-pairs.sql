SELECT count(*) FROM (SELECT DISTINCT l_partkey, l_returnflag FROM lineitem)
