#pragma once

#include <mutex>

#include "parquet/chunk_reader.h"

namespace rowfeed {

// One thread's buffers for filling windows.
struct Decoder : DecoderBuffers {
  Scratch columns;

  size_t held() const { return DecoderBuffers::held() + columns.size(); }
};

// Lends each running task a decoder, and counts their memory.
class Decoders {
 public:
  // A decoder that holds more than `most_kept` bytes has met an unusual page, and is not used again.
  explicit Decoders(size_t most_kept) : most_kept_(most_kept) {}

  class Loan {
   public:
    explicit Loan(Decoders& lender);
    ~Loan();
    Decoder& operator*() const { return *decoder_; }
    Decoder* operator->() const { return decoder_.get(); }

   private:
    Decoders& lender_;
    std::unique_ptr<Decoder> decoder_;
    size_t held_ = 0;
  };

  // Returns the most bytes that were held since the last call.
  size_t take_held() { return std::max(peak_.exchange(0), held_.load()); }
  // Frees the idle decoders, and from now on those that come back.
  void close();

 private:
  std::mutex mutex_;
  size_t most_kept_;
  std::vector<std::unique_ptr<Decoder>> idle_;
  std::atomic<size_t> held_ = 0, peak_ = 0;
};

}  // namespace rowfeed
