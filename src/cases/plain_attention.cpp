#include <cmath>
#include <vector>

#include "cases/host_element.h"
#include "cases/plain.h"

namespace preftune::cases {
namespace {

// One head of one token.
struct Place {
  int64_t row;
  int64_t col;
};

struct Key {
  Place place;
  double score;
  double slope;  // Of the score, with respect to q . k
};

double dot(const Tensor& a, Place in_a, const Tensor& b, Place in_b, int size) {
  double sum = 0;
  for (int i = 0; i < size; ++i) sum += get(a, in_a.row, in_a.col + i) * get(b, in_b.row, in_b.col + i);
  return sum;
}

std::vector<Key> visible_keys(const op::Attention& a, const op::Segment& segment, Place query) {
  const int64_t position =
      segment.prefix_count + segment.key_count - segment.query_count + query.row - segment.query_begin;
  std::vector<Key> keys;
  for (int64_t j = 0; j <= position; ++j) {
    if (a.window > 0 && position - j >= a.window) continue;
    const int64_t row =
        j < segment.prefix_count ? segment.prefix_begin + j : segment.key_begin + j - segment.prefix_count;
    const Place key{op::paged_row(a.page_table(), static_cast<int32_t>(row)),
                    (query.col / a.head_size + a.head_offset) / a.group_size * a.head_size};
    const double z = a.scale * dot(a.q, query, a.k, key, a.head_size);
    if (a.soft_cap > 0) {
      const double t = std::tanh(z / a.soft_cap);
      keys.push_back({key, a.soft_cap * t, a.scale * (1 - t * t)});
    } else {
      keys.push_back({key, z, a.scale});
    }
  }
  return keys;
}

template <class Body>
void for_each_query(const op::Attention& a, const Body& body) {
  for (const op::Segment& segment : a.segments) {
    for (int64_t row = segment.query_begin; row < segment.query_begin + segment.query_count; ++row) {
      for (int64_t col = 0; col < a.q.cols; col += a.head_size)
        body(Place{row, col}, visible_keys(a, segment, {row, col}));
    }
  }
}

// Sums for a tensor, which are rounded once at the end.
class Sums {
 public:
  Sums(const Tensor& tensor, int head_size) : tensor_(tensor), head_size_(head_size), values_(tensor.size()) {}

  void add(Place to, double weight, const Tensor& tensor, Place from) {
    for (int i = 0; i < head_size_; ++i) {
      values_[to.row * tensor_.cols + to.col + i] += weight * get(tensor, from.row, from.col + i);
    }
  }

  void store() const {
    for (int64_t i = 0; i < tensor_.size(); ++i) set(tensor_, i / tensor_.cols, i % tensor_.cols, values_[i]);
  }

 private:
  Tensor tensor_;
  int head_size_;
  std::vector<double> values_;
};

}  // namespace

void PlainBackend::run(const op::AttentionForward& op) {
  const op::Attention& a = op.attention;
  Sums out(op.out, a.head_size);
  for_each_query(a, [&](Place query, const std::vector<Key>& keys) {
    double total = 0;
    for (const Key& key : keys) total += std::exp(key.score);
    for (const Key& key : keys) out.add(query, std::exp(key.score) / total, a.v, key.place);
    set(op.log_sum_exp, query.col / a.head_size, query.row, std::log(total));
  });
  out.store();
}

void PlainBackend::run(const op::AttentionBackward& op) {
  const op::Attention& a = op.attention;
  Sums q_gradient(op.q_gradient, a.head_size);
  Sums k_gradient(op.k_gradient, a.head_size);
  Sums v_gradient(op.v_gradient, a.head_size);
  for_each_query(a, [&](Place query, const std::vector<Key>& keys) {
    const double mean = dot(op.out_gradient, query, op.out, query, a.head_size);
    for (const Key& key : keys) {
      const double weight = std::exp(key.score - get(op.log_sum_exp, query.col / a.head_size, query.row));
      const double gradient = weight * (dot(op.out_gradient, query, a.v, key.place, a.head_size) - mean) * key.slope;
      q_gradient.add(query, gradient, a.k, key.place);
      k_gradient.add(key.place, gradient, a.q, query);
      v_gradient.add(key.place, weight, op.out_gradient, query);
    }
  });
  q_gradient.store();
  k_gradient.store();
  v_gradient.store();
}

}  // namespace preftune::cases
