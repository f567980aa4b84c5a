#include "window/decoders.h"

namespace rowfeed {

Decoders::Loan::Loan(Decoders& lender) : lender_(lender) {
  const std::lock_guard lock(lender.mutex_);
  if (lender.idle_.empty()) {
    decoder_ = std::make_unique<Decoder>();
    return;
  }
  decoder_ = std::move(lender.idle_.back());
  lender.idle_.pop_back();
  held_ = decoder_->held();
}

Decoders::Loan::~Loan() {
  const std::lock_guard lock(lender_.mutex_);
  const size_t held = decoder_->held();
  lender_.held_ += held - held_;
  lender_.peak_ = std::max(lender_.peak_.load(), lender_.held_.load());
  if (held < lender_.most_kept_) {
    lender_.idle_.push_back(std::move(decoder_));
  } else {
    lender_.held_ -= held;
  }
}

void Decoders::close() {
  const std::lock_guard lock(mutex_);
  most_kept_ = 0;
  idle_.clear();
}

}  // namespace rowfeed
