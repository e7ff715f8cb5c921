package journal

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/batchfit/batchfit/internal/ledger"
)

// This file holds a stored format, which docs/journal.md describes. Every later release must read each version of it.

const (
	fileHeader = "batchfit journal 1\n"
	// A frame is the mark, the entry's length, its CRC-32C, and the entry.
	frameMark       = "\xbfJ"
	frameHeaderSize = len(frameMark) + 4 + 4
	maxFrameSize    = frameHeaderSize + ledger.MaxEntryBytes
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func appendFrame(dst, entry []byte) []byte {
	dst = binary.BigEndian.AppendUint32(append(dst, frameMark...), uint32(len(entry)))
	return append(binary.BigEndian.AppendUint32(dst, crc32.Checksum(entry, castagnoli)), entry...)
}

// frameSize returns the size of the frame that src starts with, or 0 if it starts with no frame's header.
func frameSize(src []byte) int {
	if len(src) < frameHeaderSize || string(src[:len(frameMark)]) != frameMark {
		return 0
	}
	if length := binary.BigEndian.Uint32(src[len(frameMark):]); length > 0 && length <= ledger.MaxEntryBytes {
		return frameHeaderSize + int(length)
	}
	return 0
}

// entryOf returns the entry of the frame that src starts with, or nil if that is not whole and sound.
func entryOf(src []byte) []byte {
	size := frameSize(src)
	if size == 0 || size > len(src) || crc32.Checksum(src[frameHeaderSize:size], castagnoli) != binary.BigEndian.Uint32(src[frameHeaderSize-4:]) {
		return nil
	}
	return src[frameHeaderSize:size]
}

// scan reads a journal file, and returns where its last sound frame ends. It calls damaged for what is unreadable, except
// for the torn end that an interrupted write leaves. An error is that of src.
func scan(src io.Reader, read func(position int64, entry []byte), damaged func(error)) (end int64, err error) {
	r := bufio.NewReaderSize(src, 2*maxFrameSize)
	peek := func(n int) []byte {
		ahead, failure := r.Peek(n)
		if failure != nil && !errors.Is(failure, io.EOF) {
			err = failure
		}
		return ahead
	}
	if header := peek(len(fileHeader)); string(header) != fileHeader {
		if err == nil {
			damaged(headerError(header))
		}
		return 0, err
	}
	_, _ = r.Discard(len(fileHeader)) // it has been peeked at, as has all that is discarded below
	end = int64(len(fileHeader))
	for at, garbage, frames := end, 0, 0; err == nil; {
		head := peek(frameHeaderSize)
		if len(head) == 0 {
			if garbage > maxFrameSize || frames > 1 {
				damaged(fmt.Errorf("the file ends in %d bytes that hold no entry", at-end))
			}
			break
		}
		size, isZero := frameSize(head), head[0] == 0
		entry := entryOf(peek(size))
		switch {
		case entry != nil:
			if at > end {
				damaged(fmt.Errorf("the %d bytes at position %d hold no entry", at-end, end))
			}
			read(at, entry)
			end, garbage, frames = at+int64(size), 0, 0
		case size > 0:
			size, frames = 1, frames+1
		case isZero: // the file ends in zeros that are yet to be overwritten
			size = 1
		default:
			size, garbage = 1, garbage+1
		}
		_, _ = r.Discard(size)
		at += int64(size)
	}
	return end, err
}

func headerError(header []byte) error {
	if name := fileHeader[:len(fileHeader)-2]; bytes.HasPrefix(header, []byte(name)) {
		return errors.New("the file has a format version that this release does not read")
	}
	return errors.New("the file does not start as a journal does")
}

// readEntry returns the entry at a position of a journal file, or nil if there is none.
func readEntry(file io.ReaderAt, position int64) ([]byte, error) {
	frame := make([]byte, frameHeaderSize)
	_, err := file.ReadAt(frame, position)
	if err == nil {
		frame = make([]byte, frameSize(frame))
		_, err = file.ReadAt(frame, position)
	}
	if errors.Is(err, io.EOF) {
		return nil, nil
	}
	return entryOf(frame), err
}
