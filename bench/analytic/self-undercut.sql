SELECT count(*), sum(a.ps_supplycost - b.ps_supplycost) FROM partsupp a JOIN partsupp b
ON a.ps_partkey = b.ps_partkey AND a.ps_supplycost > 2 * b.ps_supplycost AND b.ps_availqty > a.ps_availqty
