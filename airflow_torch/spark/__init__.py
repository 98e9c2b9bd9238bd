"""Everything that runs on Spark. The only importer of pyspark."""
