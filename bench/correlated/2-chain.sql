-- A brand names its maker, so the parts are far more than estimated. An open order is hardly ever old, so the
-- orders are far fewer. The estimate starts from the wrong end of the chain.
SELECT count(*), sum(a.l_quantity)
FROM part, lineitem a, lineitem b, orders
WHERE p_partkey = a.l_partkey AND a.l_partkey = b.l_partkey AND b.l_orderkey = o_orderkey
  AND p_mfgr = 'Manufacturer#1' AND p_brand LIKE 'Brand#1%' AND substr(p_brand, 7, 1) = '1'
  AND o_orderstatus = 'O' AND o_orderdate < DATE '1995-03-01'
