// The arguments of kernels that walk along sequences.

struct Spans {
  const int *table, *rows;  // rows may be null
  int stride;
  METHOD int first(int sequence) const { return table[sequence * stride]; }
  METHOD int count(int sequence) const { return table[sequence * stride + 1]; }
  METHOD int row(int token) const { return rows ? rows[token] : token; }
};

// Columns of a wider matrix of floats, which may have no rows.
struct States {
  float* data;
  int stride, rows;
  METHOD float* row(int index) const { return index < rows ? data + i64(index) * stride : nullptr; }
};
