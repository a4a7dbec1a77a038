-- Each condition in a HAVING is guessed to keep a third of the groups. The first keeps very few, and the four in the
-- second all say the same and keep every group.
SELECT count(*), sum(ps_availqty)
FROM (SELECT l_orderkey AS big_order FROM lineitem GROUP BY l_orderkey HAVING sum(l_quantity) > 290) big,
     (SELECT l_partkey AS sold_part FROM lineitem WHERE l_shipdate > DATE '1998-01-01' GROUP BY l_partkey
      HAVING sum(l_quantity) > 0 AND max(l_quantity) > 0 AND sum(l_extendedprice) > 0 AND max(l_extendedprice) > 0) sold,
     lineitem, partsupp
WHERE big_order = l_orderkey AND l_partkey = sold_part AND ps_partkey = sold_part
